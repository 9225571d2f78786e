# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Padding and masking as loops over one sequence. A file mirrors the NumPy module of its name.

Nothing here checks an index by itself. The functions that Python calls check every size first,
and whatever a user's array holds is checked where it serves as an index, since another thread may
write to the array while the GIL is released.
"""

cimport numpy as cnp
from libc.stdint cimport (
    INT32_MAX, INT64_MAX, UINT32_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t,
    uint32_t, uint64_t,
)

cnp.import_array()

include "arrays.pxi"

# batches/
include "reading.pxi"
include "padding.pxi"

include "masking/recipe.pxi"
include "masking/draws.pxi"
include "masking/eligibility.pxi"
include "masking/units.pxi"
include "masking/counts.pxi"
include "masking/shuffling.pxi"
include "masking/selection.pxi"
include "masking/weighting.pxi"
include "masking/corruption.pxi"
include "masking/pipeline.pxi"

# objectives/
include "noise.pxi"
