# NumPy arrays as pointers.

cdef bint is_plain(array, int dtype, Py_ssize_t size=-1) noexcept:
    """Whether `array` is `size` values of `dtype` (or any number), one after the other."""
    return (
        cnp.PyArray_CheckExact(array)
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), dtype)
        and cnp.PyArray_ISCARRAY_RO(array)
        and (size < 0 or cnp.PyArray_SIZE(array) == size)
    )


cdef bint is_plain_or_none(array, int dtype, Py_ssize_t size=-1) noexcept:
    return array is None or is_plain(array, dtype, size) and cnp.PyArray_NDIM(array) == 1


cdef inline void* data(array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef vector(cnp.npy_intp size, int dtype):
    return cnp.PyArray_EMPTY(1, &size, dtype, False)


cdef matrix(cnp.npy_intp rows, cnp.npy_intp width, int dtype):
    cdef cnp.npy_intp[2] shape = [rows, width]
    return cnp.PyArray_EMPTY(2, shape, dtype, False)


cdef bint all_below(const int64_t* ids, Py_ssize_t size, int64_t limit) noexcept nogil:
    """Whether 0 <= id < limit throughout. Gathering sign bits needs no branch."""
    cdef uint64_t signs = 0, highest = limit - 1
    cdef Py_ssize_t i
    for i in range(size):
        signs |= <uint64_t>ids[i] | (highest - <uint64_t>ids[i])
    return not signs >> 63
