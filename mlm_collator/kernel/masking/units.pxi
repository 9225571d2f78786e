# Words and spans: runs of eligible tokens that are chosen, and treated, as a whole.

cdef struct Unit:
    int32_t first  # position in the sequence
    int32_t size


cdef Py_ssize_t single_tokens(
    const int32_t* positions, Py_ssize_t tokens, Unit* out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(tokens):
        out[i] = Unit(positions[i], 1)
    return tokens


cdef Py_ssize_t words(
    const int32_t* positions, Py_ssize_t tokens, const uint8_t* begins, Unit* out
) noexcept nogil:
    """Group eligible tokens into words. The first one must begin a word."""
    cdef Py_ssize_t i, count = 0
    for i in range(tokens):
        out[count].size = <int32_t>i  # for now, the tokens ahead of it
        count += begins[positions[i]] != 0
    out[count].size = <int32_t>tokens
    for i in range(count):
        out[i] = Unit(positions[out[i].size], out[i + 1].size - out[i].size)
    return count


cdef Py_ssize_t spans(
    Unit* units, Py_ssize_t words, const Recipe* recipe, Draws draws
) noexcept nogil:
    """Cut every unbroken run of words into spans of random length, in place."""
    cdef uint32_t lengths = key(draws, SPAN_LENGTH)
    cdef Py_ssize_t count = 0, run = 0, run_end, last_head, head, tail, draw
    while run < words:
        run_end = run + 1
        while run_end < words and units[run_end].first == end_of(units[run_end - 1]):
            run_end += 1
        last_head = run_end - recipe.shortest_span
        head = draw = run
        while head <= last_head:
            tail = head + max(recipe.span_lengths[integer(lengths, draw) >> 16], 1)
            if tail > last_head:  # too little would be left for another span
                tail = run_end
            units[count] = Unit(units[head].first, end_of(units[tail - 1]) - units[head].first)
            head, draw, count = tail, draw + 1, count + 1
        run = run_end
    return count


cdef inline int32_t end_of(Unit unit) noexcept nogil:
    return unit.first + unit.size


cdef int64_t tokens_in(const Unit* units, Py_ssize_t count) noexcept nogil:
    cdef int32_t total = 0
    cdef Py_ssize_t i
    for i in range(count):
        total += units[i].size
    return total
