# Rows -> arrays of shape (batch, length), with no flat copy in between.

@cython.final
cdef class Layout:
    """Where the tokens of `ids` go in a batch of this `width`."""

    cdef Rows ids
    cdef Py_ssize_t width
    cdef bint left

    def __cinit__(self, Rows ids not None, Py_ssize_t width, bint left):
        if width < ids.longest:
            raise ValueError("The rows must fit the width.")
        self.ids, self.width, self.left = ids, width, left

    def pad(self, Rows column not None, int64_t filler, int64_t limit=0):
        """None unless `column` has a number for each token, from 0 to below `limit` if given."""
        if column.count != self.ids.count or column.floats and limit:
            return None
        if column.floats:
            padded = matrix(column.count, self.width, cnp.NPY_FLOAT32)
            done = pad_rows(self, column, <float*>data(padded), <float>filler, 0)
        else:
            padded = matrix(column.count, self.width, cnp.NPY_INT64)
            done = pad_rows(self, column, <int64_t*>data(padded), filler, limit)
        return padded if done else None

    def attention_mask(self, padded_ids, int64_t pad_id):
        """1 at the tokens that the rows came with, except those that are `pad_id`."""
        if not is_plain(padded_ids, cnp.NPY_INT64, self.ids.count * self.width):
            raise ValueError("Expected the ids that this layout padded.")
        mask = matrix(self.ids.count, self.width, cnp.NPY_INT64)
        cdef const int64_t* ids = <int64_t*>data(padded_ids)
        cdef int64_t* out = <int64_t*>data(mask)
        cdef Py_ssize_t row, i, start
        for row in range(self.ids.count):
            start = row * self.width + pad_row(self, row, out + row * self.width, <int64_t>0)
            for i in range(start, start + self.ids.rows[row].size):
                out[i] = ids[i] != pad_id
        return mask


cdef bint pad_rows(Layout layout, Rows column, Cell* out, Cell filler, int64_t limit) except -1:
    cdef Py_ssize_t row, size
    cdef Cell* tokens
    for row in range(column.count):
        size = column.rows[row].size
        if size != layout.ids.rows[row].size:
            return False
        tokens = out + pad_row(layout, row, out, filler)
        if not column.read(row, tokens):
            return False
        if Cell is int64_t:
            if limit and not all_below(tokens, size, limit):
                return False
        out += layout.width
    return True


cdef inline Py_ssize_t pad_row(Layout layout, Py_ssize_t row, Cell* out, Cell filler) noexcept:
    """Write one row's padding. Returns where its tokens start."""
    cdef Py_ssize_t i, size = layout.ids.rows[row].size, spare = layout.width - size
    cdef Cell* padding = out if layout.left else out + size
    for i in range(spare):
        padding[i] = filler
    return spare if layout.left else 0
