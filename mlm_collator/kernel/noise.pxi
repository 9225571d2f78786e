# Spans that leave the text.

from libc.math cimport rint


def hide_spans(bounds, ids, eligible, double rate, double mean_length, uint64_t salt, numbers):
    """The bounds and the values of what `masking.add_noise` hides, for one uniform denoiser."""
    if not (is_plain(bounds, cnp.NPY_INT64) and is_plain(ids, cnp.NPY_INT64)):
        return None
    cdef Py_ssize_t size = cnp.PyArray_SIZE(ids), sequences = cnp.PyArray_SIZE(bounds) - 1
    if not (
        sequences > 0 and 0 <= rate <= 1 and mean_length >= 1
        and is_plain(eligible, cnp.NPY_BOOL, size)
        and is_plain_or_none(numbers, cnp.NPY_INT64, sequences)
    ):
        return None
    own_bounds = cnp.PyArray_Copy(bounds)
    cdef const int64_t* starts = <int64_t*>data(own_bounds)
    cdef Py_ssize_t longest = longest_sequence(starts, sequences, size)
    if not 0 <= longest < INT32_MAX // BUCKETS_PER_ITEM - 1:
        return None
    cdef Workspace room = Workspace.__new__(Workspace, longest + 2, False)

    hidden_bounds, hidden = vector(sequences + 1, cnp.NPY_INT64), vector(size, cnp.NPY_INT64)
    cdef int64_t* ends = <int64_t*>data(hidden_bounds)
    cdef int64_t* out = <int64_t*>data(hidden)
    cdef const int64_t* values = <int64_t*>data(ids)
    cdef const int64_t* own_numbers = <int64_t*>data(numbers)
    cdef const uint8_t* allowed = <uint8_t*>data(eligible)
    cdef Py_ssize_t row, start, tokens
    cdef Draws draws
    ends[0] = 0
    with nogil:
        for row in range(sequences):
            start = starts[row]
            tokens = gather_eligible(
                values + start, allowed + start, starts[row + 1] - start, room.positions, room.tokens
            )
            draws = draws_for(room.tokens, tokens, own_numbers[row] if own_numbers else 0, salt)
            ends[row + 1] = ends[row] + hide(
                start, tokens, rate, mean_length, draws, room, out + ends[row]
            )
    return hidden_bounds, hidden[: ends[sequences]]


cdef Py_ssize_t hide(
    Py_ssize_t start, Py_ssize_t tokens, double rate, double mean_length, Draws draws,
    Workspace room, int64_t* out,
) noexcept nogil:
    """Write the positions of one sequence's hidden tokens. Returns how many there are."""
    cdef Py_ssize_t count = min(<Py_ssize_t>(rate * tokens + fraction(draws, COUNT)), tokens)
    if not count:
        return 0
    cdef Py_ssize_t gaps = tokens - count + 1
    cdef Py_ssize_t spans = min(max(<Py_ssize_t>rint(count / mean_length), 1), count, gaps)
    cdef int32_t* lasts = room.ahead  # each span's last token, among the hidden ones
    cdef int32_t* kept_before = room.treatments
    pick(key(draws, SPAN_LENGTH), spans - 1, count - 1, &room.shuffler, lasts)
    lasts[spans - 1] = count - 1
    pick(key(draws, ORDER), spans, gaps, &room.shuffler, kept_before)
    cdef Py_ssize_t i, span = 0
    for i in range(count):
        out[i] = start + room.positions[i + kept_before[span]]
        span += i == lasts[span]
    return count


cdef void pick(
    uint32_t key, Py_ssize_t how_many, Py_ssize_t out_of, Shuffler* shuffler, int32_t* out
) noexcept nogil:
    """Some of the numbers below `out_of`, ascending. `out` has room for one more."""
    if not how_many:
        return
    integers(key, out_of, shuffler.scores)
    cdef uint32_t cutoff = score_of(lowest(shuffler, out_of, how_many)[how_many - 1])
    cdef Py_ssize_t i, count = 0
    for i in range(out_of):
        out[count] = <int32_t>i
        count += shuffler.scores[i] <= cutoff


def splice(ids, real, targets, shown, int64_t gone):
    """The bounds and the values of `masking.splice`. The targets must ascend."""
    if not (is_plain(ids, cnp.NPY_INT64) and cnp.PyArray_NDIM(ids) == 2):
        return None
    cdef Py_ssize_t rows = cnp.PyArray_DIM(ids, 0), width = cnp.PyArray_DIM(ids, 1)
    if not (is_plain(real, cnp.NPY_BOOL, rows * width) and is_plain(targets, cnp.NPY_INT64)):
        return None
    cdef Py_ssize_t edits = cnp.PyArray_SIZE(targets)
    if not is_plain(shown, cnp.NPY_INT64, edits):
        return None
    bounds, values = vector(rows + 1, cnp.NPY_INT64), vector(rows * width, cnp.NPY_INT64)
    cdef const int64_t* given = <int64_t*>data(ids)
    cdef const int64_t* places = <int64_t*>data(targets)
    cdef const int64_t* replacements = <int64_t*>data(shown)
    cdef const uint8_t* is_real = <uint8_t*>data(real)
    cdef int64_t* ends = <int64_t*>data(bounds)
    cdef int64_t* out = <int64_t*>data(values)
    cdef Py_ssize_t row, at, done = 0, count = 0
    cdef int64_t value, upcoming = places[0] if edits else -1
    ends[0] = 0
    for row in range(rows):
        for at in range(row * width, (row + 1) * width):
            value = given[at]
            if at == upcoming:
                value = replacements[done]
                done += 1
                upcoming = places[done] if done < edits else -1
            out[count] = value
            count += (is_real[at] != 0) & (value != gone)
        ends[row + 1] = count
    return (bounds, values[:count]) if done == edits else None
