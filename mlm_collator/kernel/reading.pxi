# A column's rows, read from where they lie: Python lists or Arrow buffers.

cimport cython
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp

cdef extern from "Python.h":  # on borrowed references, so that reading an item never writes to it
    PyObject** PySequence_Fast_ITEMS(object)
    bint is_int "PyLong_Check" (PyObject*)
    bint is_float "PyFloat_CheckExact" (PyObject*)
    double float_value "PyFloat_AS_DOUBLE" (PyObject*)
    bint likely(bint)


cdef struct Row:
    Py_ssize_t size
    const void* values  # when it was measured. A list may move its items, so there it is a hint.
    const uint8_t* bitmap  # Arrow's, with a 0 for each missing value. NULL if none is.
    Py_ssize_t first_bit


cdef class Rows:
    """Rows of numbers, measured but not yet read."""

    cdef Row* rows
    cdef Py_ssize_t count, shortest, longest, itemsize
    cdef bint floats

    def __cinit__(self, Py_ssize_t count):
        self.rows = <Row*>calloc(count + 1, sizeof(Row))  # an empty one follows the last
        if not self.rows:
            raise MemoryError
        self.count, self.shortest = count, INT32_MAX

    def __dealloc__(self):
        free(self.rows)

    cdef void measure(self, Py_ssize_t row, const void* values, Py_ssize_t size) noexcept:
        self.rows[row] = Row(size, values, NULL, 0)
        self.shortest, self.longest = min(self.shortest, size), max(self.longest, size)

    cdef bint read(self, Py_ssize_t row, void* out) except -1:
        """Write a row as int64, or as float32 if `floats`. False if it holds anything else."""
        return False


# Lists


def by_column(examples):
    """Each column's cells, if `examples` is a list of dicts with the same keys."""
    if type(examples) is not list or not examples:
        return None
    cdef tuple rows = tuple(<list>examples)
    for row in rows:
        if type(row) is not dict or len(<dict>row) != len(<dict>rows[0]):
            return None
    try:
        return {name: [(<dict>row)[name] for row in rows] for name in <dict>rows[0]}
    except KeyError:
        return None


cdef Rows as_rows(cells, none):
    """None unless `cells` are `Rows` or a list of lists. The integer `none` stands in for None."""
    if isinstance(cells, Rows):
        return cells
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
        rows.measure(row, PySequence_Fast_ITEMS(values), len(<list>values))
    rows.lists, rows.none, rows.itemsize = lists, none, sizeof(PyObject*)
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
    # A row of an attention mask or of segment ids is usually one object, repeated.
    cdef bint repeated = size > 1 and not memcmp(items, items + 1, (size - 1) * sizeof(PyObject*))
    cdef Py_ssize_t i
    for i in range(1 if repeated else size):
        if likely(is_int(items[i])):
            out[i] = <object>items[i]
        elif items[i] == <PyObject*>None and none is not None:
            out[i] = none
        else:
            return False
    if repeated:
        fill(out, size, out[0])
    return True


cdef bint read_floats(PyObject** items, Py_ssize_t size, float* out) noexcept:
    cdef Py_ssize_t i
    for i in range(size):
        if not is_float(items[i]):
            return False
        out[i] = <float>float_value(items[i])
    return True


# Arrow


def arrow_rows(views, chunks, places, int64_t null):
    """The rows at `places` within `chunks`, if each `views[chunk]` has values and offsets.

    `null` stands in for the values that a view's bitmap marks as missing.
    """
    if not (isinstance(views, dict) and is_plain(chunks, cnp.NPY_INT64)):
        return None
    if not is_plain(places, cnp.NPY_INT64, cnp.PyArray_SIZE(chunks)):
        return None
    cdef ArrowRows rows = ArrowRows.__new__(ArrowRows, cnp.PyArray_SIZE(chunks))
    cdef Py_buffer* values
    cdef Py_buffer* offsets
    cdef Py_buffer* bitmap
    cdef Py_ssize_t row, at, start, end, first_bit
    rows.views, rows.null = [], null
    for row in range(rows.count):
        chunk, at = (<int64_t*>data(chunks))[row], (<int64_t*>data(places))[row]
        view = (<dict>views).get(chunk) or views[chunk]  # the slower lookup makes a missing one
        value_view, offset_view, validity = view
        values, offsets = buffer_of(value_view), buffer_of(offset_view)
        if not values or not offsets or not 0 <= at < offsets.shape[0] - 1:
            return None
        if row and values.format[0] != rows.code:
            return None
        start, end = offset(offsets, at), offset(offsets, at + 1)
        if not 0 <= start <= end <= values.shape[0]:  # Arrow does not validate a file that it maps
            return None
        rows.views.append(view)
        rows.code, rows.itemsize = values.format[0], values.itemsize
        rows.measure(row, <char*>values.buf + start * values.itemsize, end - start)
        if validity is not None:
            bitmap_view, first_bit = validity
            bitmap = buffer_of(bitmap_view)
            if not bitmap or rows.code in b"fd" or not 0 <= first_bit <= 8 * bitmap.len - end:
                return None
            rows.rows[row].bitmap = <uint8_t*>bitmap.buf
            rows.rows[row].first_bit = first_bit + start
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
    cdef int64_t null
    cdef char code  # the values' type, as the struct module writes it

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
        if self.rows[row].bitmap:
            fill_gaps(self.rows[row], self.null, <int64_t*>out)
        return True


cdef void fill_gaps(Row row, int64_t null, int64_t* out) noexcept:
    cdef Py_ssize_t bit
    for bit in range(row.first_bit, row.first_bit + row.size):
        if not row.bitmap[bit >> 3] >> (bit & 7) & 1:
            out[bit - row.first_bit] = null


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


cdef vectorised convert(Stored* values, Py_ssize_t size, Cell* out) noexcept:
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = <Cell>values[i]
