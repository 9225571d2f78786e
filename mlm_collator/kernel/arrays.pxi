# NumPy arrays as pointers, and the plainest loops over them.

# A function that returns `vectorised` returns nothing. Where the loader can choose by CPU, it is
# compiled a second time for AVX2, which has the multiplications and comparisons that SSE2 lacks.
cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
    #define VECTORISED __attribute__((target_clones("avx2", "default"))) void
    #else
    #define VECTORISED void
    #endif
    #ifndef __GNUC__
    #define __builtin_prefetch(address)
    #endif
    """
    void prefetch_line "__builtin_prefetch" (const void*) nogil
    ctypedef void vectorised "VECTORISED"

ctypedef fused Cell:  # of a batch
    int64_t
    float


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


cdef inline void prefetch(const void* start, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(0, size, 64):
        prefetch_line(<char*>start + at)


cdef vectorised fill(Cell* out, Py_ssize_t size, Cell value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = value


def in_range(ids, int64_t limit):
    """True if `ids` is a plain array with 0 <= id < limit throughout."""
    return is_plain(ids, cnp.NPY_INT64) and all_below(
        <int64_t*>data(ids), cnp.PyArray_SIZE(ids), limit
    )


cdef inline bint all_below(const int64_t* ids, Py_ssize_t size, int64_t limit) noexcept nogil:
    cdef uint64_t bits
    gather_signs(ids, size, limit - 1, &bits)
    return not bits >> 63


cdef vectorised gather_signs(
    const int64_t* ids, Py_ssize_t size, uint64_t highest, uint64_t* out
) noexcept nogil:
    """The top bit is set if any id, or its distance from the `highest`, is negative."""
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    for i in range(size):
        bits |= <uint64_t>ids[i] | (highest - <uint64_t>ids[i])
    out[0] = bits
