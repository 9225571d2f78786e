# Items in the order of their random scores.

from libc.math cimport sqrt
from libc.string cimport memset

ctypedef uint64_t Scored  # score << 32 | item, so that comparing two compares their scores

cdef enum:
    FEW = 128  # up to here, comparing every pair with no branch beats dealing into buckets
    BUCKETS_PER_ITEM = 2

cdef struct Shuffler:  # room for the longest sequence
    uint32_t* scores
    Scored* listed
    Scored* ordered
    uint32_t* buckets


cdef inline uint32_t item_of(Scored scored) noexcept nogil:
    return <uint32_t>scored


cdef inline uint32_t score_of(Scored scored) noexcept nogil:
    return scored >> 32


cdef const Scored* lowest(Shuffler* shuffler, Py_ssize_t items, Py_ssize_t wanted) noexcept nogil:
    """The `wanted` lowest of the `items` scores in the shuffler, lowest first."""
    # Sort only a shortlist, long enough by two standard deviations. If it falls short, try again.
    cdef double expected = (sqrt(wanted) + 1) * (sqrt(wanted) + 1)
    cdef uint32_t cutoff = 0
    cdef Py_ssize_t listed = 0
    while listed < wanted:
        cutoff = <uint32_t>(UINT32_MAX * (expected / max(expected, items)))
        listed = shortlist(shuffler.scores, items, cutoff, shuffler.listed)
        expected *= 2
    if listed <= FEW:
        sort_few(shuffler.listed, listed, shuffler.ordered)
    else:
        sort_many(shuffler.listed, listed, cutoff, shuffler.buckets, shuffler.ordered)
    return shuffler.ordered


cdef Py_ssize_t shortlist(
    const uint32_t* scores, Py_ssize_t items, uint32_t cutoff, Scored* out
) noexcept nogil:
    cdef Py_ssize_t i, count = 0
    for i in range(items):
        out[count] = <uint64_t>scores[i] << 32 | i
        count += scores[i] <= cutoff
    return count


cdef vectorised sort_few(const Scored* listed, Py_ssize_t count, Scored* out) noexcept nogil:
    """Scores never tie, so an item's place is the number of lower scores."""
    cdef int32_t[FEW] scores  # signed, which CPUs compare in one step
    cdef Py_ssize_t i, j, padded = (count + 7) & ~7  # whole vectors leave no scalar remainder
    cdef int32_t place
    for i in range(count):
        scores[i] = <int32_t>(score_of(listed[i]) ^ 0x80000000u)
    for i in range(count, padded):
        scores[i] = INT32_MAX
    for i in range(count):
        place = 0
        for j in range(padded):
            place += scores[j] < scores[i]
        out[place] = listed[i]


cdef void sort_many(
    const Scored* listed, Py_ssize_t count, uint32_t cutoff, uint32_t* starts, Scored* out
) noexcept nogil:
    """Deal the uniform scores into buckets of equal width, then order the few that share one."""
    cdef Py_ssize_t i, j, buckets = BUCKETS_PER_ITEM * count
    cdef uint64_t scale = (<uint64_t>buckets << 32) // (<uint64_t>cutoff + 1)
    cdef Scored scored

    memset(starts, 0, buckets * sizeof(uint32_t))
    for i in range(count):
        starts[score_of(listed[i]) * scale >> 32] += 1
    sizes_to_starts(starts, buckets)
    for i in range(count):
        out[take_place(starts + (score_of(listed[i]) * scale >> 32))] = listed[i]

    for i in range(1, count):
        scored, j = out[i], i
        while j and out[j - 1] > scored:
            out[j] = out[j - 1]
            j -= 1
        out[j] = scored


cdef inline void sizes_to_starts(uint32_t* buckets, Py_ssize_t count) noexcept nogil:
    cdef uint32_t total = 0
    cdef Py_ssize_t i
    for i in range(count):
        buckets[i], total = total, total + buckets[i]


cdef inline uint32_t take_place(uint32_t* start) noexcept nogil:
    """The next free place in a bucket."""
    start[0] += 1
    return start[0] - 1
