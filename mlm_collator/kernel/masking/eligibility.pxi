# Which positions may be targets.

from libc.string cimport memchr


def eligible(ids, maskable, attention_mask, special_tokens_mask, labels, int64_t ignored):
    """The positions whose id is `maskable`, and that none of the three columns protects."""
    if not (is_plain(ids, cnp.NPY_INT64) and is_plain(maskable, cnp.NPY_BOOL)):
        return None
    for column in attention_mask, special_tokens_mask, labels:
        if column is not None and not (
            is_plain(column, cnp.NPY_INT64) and cnp.PyArray_SAMESHAPE(column, ids)
        ):
            return None

    result = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(ids), cnp.PyArray_DIMS(ids), cnp.NPY_BOOL, False)
    cdef uint8_t* allowed = <uint8_t*>data(result)
    cdef const int64_t* tokens = <int64_t*>data(ids)
    cdef const int64_t* attended = <int64_t*>data(attention_mask)
    cdef const int64_t* special = <int64_t*>data(special_tokens_mask)
    cdef const int64_t* labelled = <int64_t*>data(labels)
    cdef const uint8_t* table = <uint8_t*>data(maskable)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(ids), vocab_size = cnp.PyArray_SIZE(maskable)
    cdef bint known
    with nogil:
        known = look_up(table, vocab_size, tokens, size, allowed)
        if known and attended:
            require(attended, False, 0, size, allowed)
        if known and special:
            require(special, True, 0, size, allowed)
        if known and labelled:
            require(labelled, False, ignored, size, allowed)
    return result if known else None


cdef bint look_up(
    const uint8_t* table, uint64_t vocab_size, const int64_t* ids, Py_ssize_t size, uint8_t* out
) noexcept nogil:
    """False if an id is not in the table."""
    cdef uint64_t token
    cdef Py_ssize_t i
    for i in range(size):
        token = ids[i]
        if token >= vocab_size:
            return False
        out[i] = table[token]
    return True


cdef vectorised require(
    const int64_t* column, uint8_t equal, int64_t value, Py_ssize_t size, uint8_t* allowed
) noexcept nogil:
    """Keep allowed only the positions where `column` is `equal` to `value`, or is not."""
    cdef Py_ssize_t i
    for i in range(size):
        allowed[i] &= <uint8_t>(column[i] == value) == equal


cdef Py_ssize_t gather_eligible(
    const int64_t* ids, const uint8_t* eligible, Py_ssize_t size,
    int32_t* positions, uint32_t* tokens,
) noexcept nogil:
    """List a sequence's eligible tokens. They come in long runs, so it goes a run at a time."""
    cdef Py_ssize_t count = 0, end, start = find(True, eligible, 0, size)
    while start < size:
        end = find(False, eligible, start + 1, size)
        list_run(ids, <int32_t>start, end - start, positions + count, tokens + count)
        count += end - start
        start = find(True, eligible, end, size)
    return count


cdef inline Py_ssize_t find(
    bint flag, const uint8_t* flags, Py_ssize_t start, Py_ssize_t end
) noexcept nogil:
    """The first place from `start` on that holds `flag`, or else `end`."""
    cdef const uint8_t* found = <uint8_t*>memchr(flags + start, flag, end - start)
    return found - flags if found else end


cdef vectorised list_run(
    const int64_t* ids, int32_t start, Py_ssize_t size, int32_t* positions, uint32_t* tokens
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        positions[i], tokens[i] = start + <int32_t>i, <uint32_t>ids[start + i]
