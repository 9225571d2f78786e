# Which positions may be targets.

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
    cdef uint64_t token, vocab_size = cnp.PyArray_SIZE(maskable)
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(ids)
    with nogil:
        for i in range(size):
            token = tokens[i]
            if token >= vocab_size:
                with gil:
                    return None
            allowed[i] = (
                table[token]
                & (not attended or attended[i] != 0)
                & (not special or special[i] == 0)
                & (not labelled or labelled[i] != ignored)
            )
    return result


cdef Py_ssize_t gather_eligible(
    const int64_t* ids, const uint8_t* eligible, Py_ssize_t size,
    int32_t* positions, uint32_t* tokens,
) noexcept nogil:
    """List a sequence's eligible tokens. Writing each and keeping some needs no branch."""
    cdef Py_ssize_t i, count = 0
    for i in range(size):
        positions[count], tokens[count] = <int32_t>i, <uint32_t>ids[i]
        count += eligible[i] != 0
    return count
