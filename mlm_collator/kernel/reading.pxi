# A column's rows, read from where they lie: Python lists or Arrow buffers.

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from libc.stdlib cimport calloc, free

cdef extern from "Python.h":  # on borrowed references, so that reading an item never writes to it
    PyObject** PySequence_Fast_ITEMS(object)
    bint is_int "PyLong_Check" (PyObject*)
    bint is_float "PyFloat_CheckExact" (PyObject*)


cdef struct Row:
    Py_ssize_t size
    const void* values  # in an Arrow buffer


cdef class Rows:
    """Rows of numbers, measured but not yet read."""

    cdef Row* rows
    cdef readonly Py_ssize_t count, shortest, longest
    cdef readonly bint floats

    def __cinit__(self, Py_ssize_t count):
        self.rows = <Row*>calloc(count + 1, sizeof(Row))
        if not self.rows:
            raise MemoryError
        self.count, self.shortest = count, INT32_MAX

    def __dealloc__(self):
        free(self.rows)

    cdef void measure(self, Py_ssize_t row, Py_ssize_t size) noexcept:
        self.rows[row].size = size
        self.shortest, self.longest = min(self.shortest, size), max(self.longest, size)

    cdef bint read(self, Py_ssize_t row, void* out) except -1:
        """Write a row as int64, or as float32 if `floats`. False if it holds anything else."""
        return False


# Lists


def list_rows(cells, none=None):
    """`cells` as `Rows`, if it is a list of lists. The integer `none` stands in for None."""
    if type(cells) is not list:
        return None
    cdef tuple lists = tuple(<list>cells)
    cdef ListRows rows = ListRows.__new__(ListRows, len(lists))
    cdef Py_ssize_t row
    for row in range(len(lists)):
        values = lists[row]
        if type(values) is not list:
            return None
        if not rows.longest and <list>values:
            rows.floats = is_float(PySequence_Fast_ITEMS(values)[0])
        rows.measure(row, len(<list>values))
    rows.lists, rows.none = lists, none
    return rows


@cython.internal
cdef class ListRows(Rows):
    cdef tuple lists
    cdef object none

    cdef bint read(self, Py_ssize_t row, void* out) except -1:
        # The list may have changed since it was measured. From here on it cannot: we hold the GIL,
        # and reading a true int or float runs no Python code.
        cdef list values = self.lists[row]
        if len(values) != self.rows[row].size:
            return False
        if self.floats:
            return read_floats(PySequence_Fast_ITEMS(values), len(values), <float*>out)
        try:
            return read_ints(PySequence_Fast_ITEMS(values), len(values), self.none, <int64_t*>out)
        except OverflowError:
            return False


cdef bint read_ints(PyObject** items, Py_ssize_t size, none, int64_t* out) except -1:
    cdef PyObject* previous = NULL
    cdef int64_t value = 0
    cdef Py_ssize_t i
    for i in range(size):
        if items[i] != previous:  # masks and segment ids repeat one object
            previous = items[i]
            if is_int(previous):
                value = <object>previous
            elif previous == <PyObject*>None and is_int(<PyObject*>none):
                value = none
            else:
                return False
        out[i] = value
    return True


cdef bint read_floats(PyObject** items, Py_ssize_t size, float* out) noexcept:
    cdef Py_ssize_t i
    for i in range(size):
        if not is_float(items[i]):
            return False
        out[i] = <float>PyFloat_AS_DOUBLE(<object>items[i])
    return True


# Arrow


def arrow_rows(views, list places):
    """The rows at `places`, which are (chunk, row), if `views[chunk]` has values and offsets."""
    cdef ArrowRows rows = ArrowRows.__new__(ArrowRows, len(places))
    cdef Py_buffer* values
    cdef Py_buffer* offsets
    cdef Py_ssize_t row, at, start, end
    rows.views = []
    for row in range(rows.count):
        with cython.boundscheck(True):
            chunk, at = <tuple?>places[row]
        view = views[chunk]
        value_view, offset_view = view[0], view[1]
        values, offsets = buffer_of(value_view), buffer_of(offset_view)
        if not values or not offsets or not 0 <= at < offsets.shape[0] - 1:
            return None
        if row and values.format[0] != rows.code:
            return None
        start, end = offset(offsets, at), offset(offsets, at + 1)
        if not 0 <= start <= end <= values.shape[0]:  # Arrow does not validate a file that it maps
            return None
        rows.views.append(value_view)
        rows.code, rows.itemsize = values.format[0], values.itemsize
        rows.rows[row].values = <char*>values.buf + start * values.itemsize
        rows.measure(row, end - start)
    rows.floats = rows.code in b"fd"
    return rows


cdef Py_buffer* buffer_of(view) noexcept:
    """The buffer behind a memoryview of native numbers, one after the other. Otherwise NULL."""
    if not PyMemoryView_Check(view):
        return NULL
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
    if buffer.ndim != 1 or buffer.strides[0] != buffer.itemsize:
        return NULL
    if buffer.format[0] not in b"bhilqBHILQfd" or <size_t>buffer.buf & (buffer.itemsize - 1):
        return NULL
    return buffer


cdef inline int64_t offset(Py_buffer* offsets, Py_ssize_t at) noexcept:
    if offsets.itemsize == 4:
        return (<int32_t*>offsets.buf)[at]
    return (<int64_t*>offsets.buf)[at] if offsets.itemsize == 8 else -1


@cython.internal
cdef class ArrowRows(Rows):
    cdef list views  # which keep the buffers alive
    cdef char code  # the values' type, as the struct module writes it
    cdef Py_ssize_t itemsize

    cdef bint read(self, Py_ssize_t row, void* out) except -1:
        cdef const void* values = self.rows[row].values
        cdef Py_ssize_t size = self.rows[row].size
        if self.code == b"f":
            convert(<float*>values, size, <float*>out)
        elif self.code == b"d":
            convert(<double*>values, size, <float*>out)
        elif self.itemsize == 8:
            convert(<int64_t*>values, size, <int64_t*>out)
        elif self.code == b"b":
            convert(<int8_t*>values, size, <int64_t*>out)
        elif self.code == b"B":
            convert(<uint8_t*>values, size, <int64_t*>out)
        elif self.code == b"h":
            convert(<int16_t*>values, size, <int64_t*>out)
        elif self.code == b"H":
            convert(<uint16_t*>values, size, <int64_t*>out)
        elif self.code in b"il":
            convert(<int32_t*>values, size, <int64_t*>out)
        else:
            convert(<uint32_t*>values, size, <int64_t*>out)
        return True


ctypedef fused Stored:
    int8_t
    uint8_t
    int16_t
    uint16_t
    int32_t
    uint32_t
    int64_t
    float
    double

ctypedef fused Cell:
    int64_t
    float


cdef inline void convert(Stored* values, Py_ssize_t size, Cell* out) noexcept:
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = <Cell>values[i]
