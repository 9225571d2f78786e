# Which units become targets.

cdef struct Selection:  # the chosen units, in a random line-up of the sequence's targets
    Unit* units
    int32_t* ahead  # for each, the target tokens ahead of it in the line-up
    Py_ssize_t count
    int64_t total  # target tokens


cdef inline bint coin(uint32_t score, Quota quota) noexcept nogil:
    return score * PER_INTEGER < quota.rate


cdef void select_tokens(
    const int32_t* positions, Py_ssize_t tokens, Quota quota, const Recipe* recipe, Draws draws,
    Shuffler* shuffler, Selection* chosen,
) noexcept nogil:
    """Choose the lowest-scoring tokens."""
    cdef Py_ssize_t i, heads = 0, count = quota.count
    integers(key(draws, ORDER), tokens, shuffler.scores)
    if not recipe.exact:
        for i in range(tokens):
            heads += coin(shuffler.scores[i], quota)
        count = min(max(heads, quota.least), quota.most)
    cdef const Scored* order = lowest(shuffler, tokens, count)
    for i in range(count):
        chosen.units[i], chosen.ahead[i] = Unit(positions[item_of(order[i])], 1), <int32_t>i
    chosen.count = chosen.total = count


cdef void select_units(
    Unit* units, Py_ssize_t count, Quota quota, const Recipe* recipe, Draws draws,
    Shuffler* shuffler, Selection* chosen,
) noexcept nogil:
    """Choose words or spans, long ones as often as short ones.

    For exact counts the shuffled units are bent into a circle, and those that start within an arc
    are chosen. The line-up then begins with the first unit in the arc.
    """
    if recipe.at_most < INT64_MAX:
        count = no_longer_than(recipe.at_most, units, count)
    if recipe.exact and recipe.span_lengths:
        count = every_other(units, count, quota, draws)
    integers(key(draws, ORDER), count, shuffler.scores)
    cdef const Scored* order = lowest(shuffler, count, count)

    cdef int64_t circle = tokens_in(units, count), origin = 0, opening = 0
    cdef Py_ssize_t i = 0
    if recipe.exact:
        origin = <int64_t>(fraction(draws, ARC) * circle)
        while opening < origin:
            opening += units[item_of(order[i])].size
            i += 1

    cdef int64_t start = 0, ahead
    cdef bint wanted
    cdef Unit unit
    for i in range(count):
        unit, ahead = units[item_of(order[i])], around(circle, opening, start)
        if recipe.exact:
            wanted = around(circle, origin, start) < quota.count
        else:
            wanted = coin(score_of(order[i]), quota)
        if (wanted or ahead < quota.least) and ahead + unit.size <= recipe.at_most:
            chosen.units[chosen.count], chosen.ahead[chosen.count] = unit, <int32_t>ahead
            chosen.count += 1
            chosen.total += unit.size
        start += unit.size


cdef inline int64_t around(int64_t circle, int64_t here, int64_t there) noexcept nogil:
    """The tokens from here to there, going forwards."""
    return there - here + (circle if there < here else 0)


cdef Py_ssize_t no_longer_than(int64_t limit, Unit* units, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, kept = 0
    for i in range(count):
        if units[i].size <= limit:
            units[kept] = units[i]
            kept += 1
    return kept


cdef Py_ssize_t every_other(Unit* spans, Py_ssize_t count, Quota quota, Draws draws) noexcept nogil:
    """Keep the odd spans or the even ones, unless a half could not supply the count."""
    cdef int64_t total = tokens_in(spans, count), in_odd = 0
    cdef Py_ssize_t i, kept = 0
    for i in range(1, count, 2):
        in_odd += spans[i].size
    if min(in_odd, total - in_odd) < quota.count:
        return count
    cdef Py_ssize_t first = fraction(draws, PARITY) * total < in_odd
    for i in range(first, count, 2):
        spans[kept] = spans[i]
        kept += 1
    return kept
