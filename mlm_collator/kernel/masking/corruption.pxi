# What the model is shown at each target: the mask token, a random token, or the token itself.

cdef enum Treatment:
    MASKED, RANDOM, KEPT

cdef struct Replacements:
    int64_t mask_id
    const int64_t* pool
    int64_t pool_size
    const int32_t* pool_index  # NULL if a token may be replaced by itself
    uint64_t vocab_size
    bint is_range  # the pool has no gap, as in most vocabularies, so arithmetic replaces its tables

cdef struct Edits:  # the batch's targets so far, as the fields of `Masked`
    int64_t* targets
    int8_t* treatments
    int64_t* originals
    int64_t* shown
    Py_ssize_t count


cdef bint read_replacements(Replacements* out, replacements) except -1:
    out.mask_id, pool, pool_index = replacements
    if not (is_plain(pool, cnp.NPY_INT64) and is_plain_or_none(pool_index, cnp.NPY_INT32)):
        return False
    out.pool, out.pool_size = <int64_t*>data(pool), cnp.PyArray_SIZE(pool)
    out.pool_index = <int32_t*>data(pool_index)
    out.vocab_size = 0 if pool_index is None else cnp.PyArray_SIZE(pool_index)
    out.is_range = out.pool_size and out.pool[0] + out.pool_size - 1 == out.pool[out.pool_size - 1]
    return True


cdef vectorised treat(
    const Selection* chosen, const Recipe* recipe, Draws draws, int32_t* treatments
) noexcept nogil:
    """A `Treatment` for each chosen unit, by where it lands on a dial divided into the shares."""
    cdef double unmasked = recipe.mask_share, kept = recipe.mask_share + recipe.random_share
    cdef double dial, spin = fraction(draws, TREATMENT), total = chosen.total
    cdef uint32_t coins = key(draws, TREATMENT)
    cdef Py_ssize_t i
    for i in range(chosen.count):
        if recipe.exact:
            dial = chosen.ahead[i] / total + spin
            dial -= <int32_t>dial
        else:
            dial = integer(coins, i) * PER_INTEGER
        treatments[i] = (dial >= unmasked) + (dial >= kept)


cdef bint corrupt(
    const int64_t* ids, Py_ssize_t start, const Selection* chosen, const int32_t* treatments,
    const Replacements* replacements, Draws draws, Edits* edits,
) noexcept nogil:
    """Add the targets of the sequence at `start` to the edits. False if one has no replacement."""
    cdef uint32_t picks = key(draws, REPLACEMENT)
    cdef Edits out = edits[0]  # a copy, which the compiler can keep in registers
    cdef Py_ssize_t i, position
    cdef int64_t original, shown
    cdef int32_t treatment
    for i in range(chosen.count):
        treatment = treatments[i]
        for position in range(start + chosen.units[i].first, start + end_of(chosen.units[i])):
            original = ids[position]
            shown = replacements.mask_id if treatment == MASKED else original
            if treatment == RANDOM:
                if not replace(&shown, replacements, integer(picks, out.count - edits.count)):
                    return False
            out.targets[out.count], out.treatments[out.count] = position, <int8_t>treatment
            out.originals[out.count], out.shown[out.count] = original, shown
            out.count += 1
    edits.count = out.count
    return True


cdef inline bint replace(
    int64_t* token, const Replacements* replacements, uint32_t draw
) noexcept nogil:
    cdef const int64_t* pool = replacements.pool
    cdef uint64_t size = replacements.pool_size, own = size, pick  # `own`: its index in the pool
    if not size:
        return False
    if replacements.pool_index:
        if <uint64_t>token[0] >= replacements.vocab_size:
            return False
        own = token[0] - pool[0] if replacements.is_range else replacements.pool_index[token[0]]
    if size == 1 and own == 0:  # the pool's only token has nothing else to become
        token[0] = replacements.mask_id
    else:
        pick = <int64_t>(draw * PER_INTEGER * <int64_t>(size - (own < size)))
        pick += pick >= own
        token[0] = pool[0] + <int64_t>pick if replacements.is_range else pool[pick]
    return True
