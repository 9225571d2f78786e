# eligibility -> units -> counts -> selection -> corruption

from libc.stdlib cimport malloc


def decide(
    bounds, ids, eligible, recipe, replacements, uint64_t salt, numbers, rates, word_begins,
    span_lengths, weights,
):
    """The targets, treatments, originals and shown ids of `masking.decide`."""
    if not (is_plain(bounds, cnp.NPY_INT64) and is_plain(ids, cnp.NPY_INT64)):
        return None
    cdef Py_ssize_t size = cnp.PyArray_SIZE(ids), sequences = cnp.PyArray_SIZE(bounds) - 1
    cdef Job job
    memset(&job, 0, sizeof(job))
    if not (
        sequences > 0
        and is_plain(eligible, cnp.NPY_BOOL, size)
        and is_plain_or_none(word_begins, cnp.NPY_BOOL, size)
        and is_plain_or_none(numbers, cnp.NPY_INT64, sequences)
        and is_plain_or_none(rates, cnp.NPY_FLOAT64, sequences)
        and is_plain_or_none(weights, cnp.NPY_FLOAT64, size)
        and read_recipe(&job.recipe, recipe, None if word_begins is None else span_lengths)
        and read_replacements(&job.replacements, replacements)
    ):
        return None
    job.ids, job.eligible = <int64_t*>data(ids), <uint8_t*>data(eligible)
    job.word_begins, job.weights = <uint8_t*>data(word_begins), <double*>data(weights)
    job.salt = salt
    job.numbers, job.rates, job.rate = <int64_t*>data(numbers), <double*>data(rates), recipe.rate

    own_bounds = cnp.PyArray_Copy(bounds)  # which no other thread can change once it is checked
    cdef const int64_t* starts = <int64_t*>data(own_bounds)
    cdef Py_ssize_t longest = longest_sequence(starts, sequences, size)
    if not 0 <= longest < INT32_MAX // BUCKETS_PER_ITEM:
        return None
    cdef Workspace workspace = Workspace.__new__(Workspace, longest, weights is not None)

    targets, treatments = vector(size, cnp.NPY_INT64), vector(size, cnp.NPY_INT8)
    originals, shown = vector(size, cnp.NPY_INT64), vector(size, cnp.NPY_INT64)
    cdef Edits edits = Edits(
        <int64_t*>data(targets), <int8_t*>data(treatments), <int64_t*>data(originals),
        <int64_t*>data(shown), 0,
    )
    cdef Py_ssize_t done = 0
    with nogil:
        while done < sequences and mask_sequence(
            &job, done, starts[done], starts[done + 1], workspace, &edits
        ):
            done += 1
    if done < sequences:
        return None
    used = slice(edits.count)
    return targets[used], treatments[used], originals[used], shown[used]


def write_out(ids, targets, originals, shown, int64_t label_pad):
    """Write what is `shown` into `ids`, and return the labels."""
    if not (is_plain(ids, cnp.NPY_INT64) and cnp.PyArray_ISWRITEABLE(ids)):
        return None
    if not is_plain(targets, cnp.NPY_INT64):
        return None
    cdef Py_ssize_t size = cnp.PyArray_SIZE(ids), count = cnp.PyArray_SIZE(targets)
    if not (
        is_plain(originals, cnp.NPY_INT64, count)
        and is_plain(shown, cnp.NPY_INT64, count)
        and all_below(<int64_t*>data(targets), count, size)
    ):
        return None
    labels = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(ids), cnp.PyArray_DIMS(ids), cnp.NPY_INT64, False)
    fill(<int64_t*>data(labels), size, label_pad)
    put(<int64_t*>data(labels), <int64_t*>data(targets), <int64_t*>data(originals), count)
    put(<int64_t*>data(ids), <int64_t*>data(targets), <int64_t*>data(shown), count)
    return labels


cdef void put(int64_t* out, const int64_t* at, const int64_t* values, Py_ssize_t count) noexcept:
    cdef Py_ssize_t i
    for i in range(count):
        out[at[i]] = values[i]


cdef struct Job:  # the arguments of `decide`. One that was None is NULL.
    const int64_t* ids
    const uint8_t* eligible
    const uint8_t* word_begins
    const int64_t* numbers
    const double* rates
    const double* weights
    double rate
    uint64_t salt
    Recipe recipe
    Replacements replacements


cdef bint mask_sequence(
    const Job* job, Py_ssize_t sequence, Py_ssize_t start, Py_ssize_t end, Workspace room,
    Edits* edits,
) noexcept nogil:
    """Add one sequence's targets to the edits. False leaves the batch to NumPy."""
    cdef const Recipe* recipe = &job.recipe
    cdef double rate = job.rates[sequence] if job.rates else job.rate
    if not 0 <= rate <= 1:
        return False

    # From here on only eligible tokens exist, so padding cannot affect any draw.
    cdef Py_ssize_t tokens = gather_eligible(
        job.ids + start, job.eligible + start, end - start, room.positions, room.tokens
    )
    cdef int64_t number = job.numbers[sequence] if job.numbers else 0
    cdef Draws draws = draws_for(room.tokens, tokens, number, job.salt)

    cdef Selection chosen = Selection(room.chosen, room.ahead, 0, 0)
    cdef Py_ssize_t units = 0
    if job.word_begins:
        if tokens and not job.word_begins[start + room.positions[0]]:
            return False
        units = words(room.positions, tokens, job.word_begins + start, room.units)
        if recipe.span_lengths:
            units = spans(room.units, units, recipe, draws)
    elif job.weights:
        units = single_tokens(room.positions, tokens, room.units)

    cdef int64_t available = tokens_in(room.units, units) if job.word_begins else tokens
    cdef Quota quota = quota_for(available, rate, recipe, draws)
    if job.weights:
        if not select_weighted(
            room.units, units, job.weights + start, quota, recipe, draws, &room.shuffler,
            &room.scales, &chosen,
        ):
            return False
    elif job.word_begins:
        select_units(room.units, units, quota, recipe, draws, &room.shuffler, &chosen)
    else:
        select_tokens(room.positions, tokens, quota, recipe, draws, &room.shuffler, &chosen)

    treat(&chosen, recipe, draws, room.treatments)
    return corrupt(job.ids, start, &chosen, room.treatments, &job.replacements, draws, edits)


cdef Py_ssize_t longest_sequence(
    const int64_t* bounds, Py_ssize_t sequences, Py_ssize_t size
) noexcept:
    """-1 unless the bounds rise from 0 to `size`."""
    cdef Py_ssize_t i, longest = 0
    for i in range(sequences):
        if not 0 <= bounds[i] <= bounds[i + 1]:
            return -1
        longest = max(longest, bounds[i + 1] - bounds[i])
    return longest if bounds[0] == 0 and bounds[sequences] == size else -1


@cython.final
@cython.internal
cdef class Workspace:
    """Room for the longest sequence. Each call has its own, so threads may share a collator."""

    cdef int32_t* positions  # of the eligible tokens
    cdef uint32_t* tokens
    cdef Unit* units
    cdef Unit* chosen
    cdef int32_t* ahead
    cdef int32_t* treatments
    cdef Shuffler shuffler
    cdef Scales scales
    cdef void* blocks[16]  # separate, so that a sanitizer sees one overrun the next
    cdef int used

    def __cinit__(self, Py_ssize_t longest, bint weighted):
        self.positions = <int32_t*>self.allot(longest, sizeof(int32_t))
        self.tokens = <uint32_t*>self.allot(longest, sizeof(uint32_t))
        self.units = <Unit*>self.allot(longest + 1, sizeof(Unit))
        self.chosen = <Unit*>self.allot(longest, sizeof(Unit))
        self.ahead = <int32_t*>self.allot(longest, sizeof(int32_t))
        self.treatments = <int32_t*>self.allot(longest, sizeof(int32_t))
        self.shuffler.scores = <uint32_t*>self.allot(longest, sizeof(uint32_t))
        self.shuffler.listed = <Scored*>self.allot(longest, sizeof(Scored))
        self.shuffler.ordered = <Scored*>self.allot(longest, sizeof(Scored))
        self.shuffler.buckets = <uint32_t*>self.allot(longest, BUCKETS_PER_ITEM * sizeof(uint32_t))
        if weighted:
            self.scales.weights = <double*>self.allot(longest, sizeof(double))
            self.scales.shares = <uint32_t*>self.allot(longest, sizeof(uint32_t))
            self.scales.wanted = <uint8_t*>self.allot(longest, sizeof(uint8_t))
            self.scales.order = <uint32_t*>self.allot(longest, sizeof(uint32_t))
            self.scales.dealt = <uint32_t*>self.allot(longest, sizeof(uint32_t))

    cdef void* allot(self, size_t count, size_t itemsize) except NULL:
        cdef void* block = malloc(max(count, <size_t>1) * itemsize)
        if not block:
            raise MemoryError
        self.blocks[self.used] = block
        self.used += 1
        return block

    def __dealloc__(self):
        for i in range(self.used):
            free(self.blocks[i])
