# Rows -> arrays of shape (batch, length), with no flat copy in between.

cdef struct Layout:  # where the tokens go
    const Row* rows
    Py_ssize_t count, width
    bint left


def pad(dict columns not None, vocabulary, padding, Py_ssize_t longest_allowed, int64_t no_word):
    """The columns that are rows of numbers, padded, with an attention mask if they had none."""
    cdef Rows column, ids = as_rows(columns.get("input_ids"), None)
    if ids is None or ids.floats or not 0 < ids.longest <= longest_allowed:
        return None
    cdef Layout layout = Layout(ids.rows, ids.count, padding.width(ids.longest), padding.left)
    if layout.width < ids.longest or layout.width > ids.shortest and vocabulary.pad_id is None:
        return None

    cdef dict fillers = padding.fillers(vocabulary)
    padded_ids = pad_column(&layout, ids, fillers["input_ids"], vocabulary.size)
    if padded_ids is None:
        return None
    batch = {"input_ids": padded_ids}
    for name, cells in columns.items():
        if name in batch:
            continue
        column = as_rows(cells, no_word if name == "word_ids" else None)
        if column is not None:
            batch[name] = padded = pad_column(&layout, column, fillers.get(name, 0), 0)
            if padded is None:
                return None
    if "attention_mask" not in columns:
        batch["attention_mask"] = attention_mask(&layout, padded_ids, vocabulary.unattended_id)
    return batch


cdef pad_column(const Layout* layout, Rows column, int64_t filler, int64_t limit):
    """None unless `column` has a number for each token, from 0 to below `limit` if that is set."""
    if column.count != layout.count:
        return None
    if column.floats:
        padded = matrix(layout.count, layout.width, cnp.NPY_FLOAT32)
        done = pad_rows(layout, column, <float*>data(padded), <float>filler, 0)
    else:
        padded = matrix(layout.count, layout.width, cnp.NPY_INT64)
        done = pad_rows(layout, column, <int64_t*>data(padded), filler, limit)
    return padded if done else None


cdef bint pad_rows(
    const Layout* layout, Rows column, Cell* out, Cell filler, int64_t limit
) except -1:
    cdef Py_ssize_t row, size
    cdef Cell* tokens
    for row in range(layout.count):
        size = column.rows[row].size
        if size != layout.rows[row].size:
            return False
        # Rows lie far apart in memory, so the CPU cannot guess where the next one is.
        prefetch(column.rows[row + 1].values, column.rows[row + 1].size * column.itemsize)
        tokens = out + pad_row(layout, row, out, filler)
        if not column.read(row, tokens):
            return False
        if Cell is int64_t:
            if limit and not all_below(tokens, size, limit):
                return False
        out += layout.width
    return True


cdef inline Py_ssize_t pad_row(
    const Layout* layout, Py_ssize_t row, Cell* out, Cell filler
) noexcept:
    """Write one row's padding. Returns where its tokens start."""
    cdef Py_ssize_t size = layout.rows[row].size, spare = layout.width - size
    fill(out if layout.left else out + size, spare, filler)
    return spare if layout.left else 0


cdef attention_mask(const Layout* layout, padded_ids, int64_t unattended_id):
    mask = matrix(layout.count, layout.width, cnp.NPY_INT64)
    cdef const int64_t* ids = <int64_t*>data(padded_ids)
    cdef int64_t* out = <int64_t*>data(mask)
    cdef Py_ssize_t row, i, start
    for row in range(layout.count):
        start = pad_row(layout, row, out, <int64_t>0)
        for i in range(start, start + layout.rows[row].size):
            out[i] = ids[i] != unattended_id
        ids, out = ids + layout.width, out + layout.width
    return mask
