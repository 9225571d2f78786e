# Items in the order of their random scores. As scores are uniform, sorting them takes linear time.

from libc.math cimport sqrt
from libc.string cimport memset

ctypedef uint64_t Scored  # score << 32 | item, so that comparing two compares their scores

cdef enum:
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
    sort(shuffler.listed, listed, cutoff, shuffler.buckets, shuffler.ordered)
    return shuffler.ordered


cdef Py_ssize_t shortlist(
    const uint32_t* scores, Py_ssize_t items, uint32_t cutoff, Scored* out
) noexcept nogil:
    cdef Py_ssize_t i, count = 0
    for i in range(items):
        out[count] = <uint64_t>scores[i] << 32 | i
        count += scores[i] <= cutoff
    return count


cdef void sort(
    const Scored* listed, Py_ssize_t count, uint32_t cutoff, uint32_t* starts, Scored* out
) noexcept nogil:
    """Deal the scores into buckets of equal width, then order the few that share one."""
    cdef Py_ssize_t i, j, buckets = BUCKETS_PER_ITEM * count
    cdef uint64_t scale = (<uint64_t>buckets << 32) // (<uint64_t>cutoff + 1)
    cdef uint32_t* start
    cdef uint32_t total = 0
    cdef Scored scored

    memset(starts, 0, buckets * sizeof(uint32_t))
    for i in range(count):
        starts[score_of(listed[i]) * scale >> 32] += 1
    for i in range(buckets):
        starts[i], total = total, total + starts[i]
    for i in range(count):
        start = &starts[score_of(listed[i]) * scale >> 32]
        out[start[0]] = listed[i]
        start[0] += 1

    for i in range(1, count):
        scored, j = out[i], i
        while j and out[j - 1] > scored:
            out[j] = out[j - 1]
            j -= 1
        out[j] = scored
