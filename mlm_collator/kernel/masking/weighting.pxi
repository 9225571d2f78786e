# Selection in which a unit's chance is proportional to its weight.

from libc.float cimport DBL_MAX
from libc.string cimport memcpy

cdef enum:
    PILE_BITS = 8
    PILES = 256

cdef extern from *:
    const double HEAVIEST "2147483648.0"  # 2**31
    const double CERTAIN "(1 - 1 / 16777216.0)"  # 1 - 2**-24

cdef struct Scales:  # room for the longest sequence. Each has a value for each unit.
    double* weights  # 0 once it is certain
    uint32_t* shares
    uint8_t* wanted
    uint32_t* order  # the line-up
    uint32_t* dealt


cdef bint select_weighted(
    Unit* units, Py_ssize_t count, const double* token_weights, Quota quota, const Recipe* recipe,
    Draws draws, Shuffler* shuffler, Scales* room, Selection* chosen,
) noexcept nogil:
    """False if a weight is negative or not finite."""
    cdef int64_t tokens = tokens_in(units, count)
    cdef double due = min(max(quota.rate * tokens, <double>quota.least), <double>quota.most)
    cdef bint sizes_differ = tokens > count
    if recipe.at_most < INT64_MAX:
        count = no_longer_than(recipe.at_most, units, count)
    if not mean_weights(units, count, token_weights, room.weights):
        return False
    cdef double scale = chances(units, count, due, room)

    integers(key(draws, ORDER), count, shuffler.scores)
    if recipe.exact and sizes_differ:
        deal_into_piles(shuffler.scores, count, room.dealt)
        sort_by_size(units, room.dealt, count, shuffler.buckets, room.order)
    else:
        deal_into_piles(shuffler.scores, count, room.order)

    cdef Py_ssize_t i
    if recipe.exact:
        under_points(count, scale, fraction(draws, ARC), room)
    else:
        for i in range(count):
            room.wanted[i] |= (
                <uint32_t>(shuffler.scores[i] << PILE_BITS) * PER_INTEGER < room.shares[i] * scale
            )

    cdef int64_t lacking = quota.least - line_up(units, count, quota.most, room, chosen)
    if lacking > 0:
        add_runners_up(units, count, shuffler.scores, lacking, room)
        line_up(units, count, quota.most, room, chosen)
    return True


cdef bint mean_weights(
    const Unit* units, Py_ssize_t count, const double* token_weights, double* out
) noexcept nogil:
    cdef Py_ssize_t i, position
    cdef double total
    cdef bint usable = True
    for i in range(count):
        total = token_weights[units[i].first]
        if units[i].size > 1:
            for position in range(units[i].first + 1, end_of(units[i])):
                total += token_weights[position]
            total /= units[i].size
        out[i] = total
        usable &= (total >= 0) & (total <= DBL_MAX)
    return usable


cdef double chances(const Unit* units, Py_ssize_t count, double due, Scales* room) noexcept nogil:
    """Marks the certain units as wanted. The others' chances are their shares times the result."""
    cdef int64_t total, certain = 0
    cdef double scale
    cdef Py_ssize_t i
    memset(room.wanted, 0, count)
    while True:
        share_out(units, count, room.weights, room.shares, &total)
        scale = max(due - certain, 0.0) / total if total else 0
        if not scale * HEAVIEST > CERTAIN:
            return scale
        for i in range(count):
            if room.shares[i] * scale > CERTAIN:
                room.wanted[i], room.weights[i] = True, 0
                certain += units[i].size


cdef vectorised share_out(
    const Unit* units, Py_ssize_t count, const double* weights, uint32_t* shares, int64_t* total
) noexcept nogil:
    cdef int64_t highest = 0, shared = 0
    cdef double heaviest
    cdef Py_ssize_t i
    cdef int64_t bits
    for i in range(count):  # positive doubles rank as their bits do, which compilers can vectorise
        memcpy(&bits, weights + i, sizeof(bits))
        highest = max(highest, bits)
    memcpy(&heaviest, &highest, sizeof(heaviest))
    if not highest:
        heaviest = 1
    for i in range(count):
        shares[i] = <uint32_t>(weights[i] / heaviest * HEAVIEST)
        shared += <uint64_t><uint32_t>units[i].size * shares[i]
    total[0] = shared


cdef void deal_into_piles(const uint32_t* scores, Py_ssize_t count, uint32_t* out) noexcept nogil:
    """The items, in the order of the top bits of their scores."""
    cdef uint32_t[PILES] starts
    cdef Py_ssize_t i
    memset(starts, 0, sizeof(starts))
    for i in range(count):
        starts[scores[i] >> 32 - PILE_BITS] += 1
    sizes_to_starts(starts, PILES)
    for i in range(count):
        out[take_place(starts + (scores[i] >> 32 - PILE_BITS))] = <uint32_t>i


cdef void sort_by_size(
    const Unit* units, const uint32_t* items, Py_ssize_t count, uint32_t* starts, uint32_t* out
) noexcept nogil:
    cdef int32_t longest = 0
    cdef Py_ssize_t i
    for i in range(count):
        longest = max(longest, units[i].size)
    memset(starts, 0, (longest + 1) * sizeof(uint32_t))
    for i in range(count):
        starts[units[i].size] += 1
    sizes_to_starts(starts, longest + 1)
    for i in range(count):
        out[take_place(starts + units[items[i]].size)] = items[i]


cdef void under_points(Py_ssize_t count, double scale, double start, Scales* room) noexcept nogil:
    """Marks the units within whose stretch of the line a whole number falls."""
    cdef Scales units = room[0]  # a copy, which the compiler can keep in registers
    cdef int64_t end = 0, passed, before = 0
    cdef Py_ssize_t i
    for i in range(count):
        end += units.shares[units.order[i]]
        passed = <int64_t>(end * scale + start)
        units.wanted[units.order[i]] |= passed > before
        before = passed


cdef void add_runners_up(
    const Unit* units, Py_ssize_t count, const uint32_t* scores, int64_t lacking, Scales* room
) noexcept nogil:
    """Fill a sequence up to its minimum, by a lottery in which weight helps."""
    cdef Py_ssize_t i, item, winner
    cdef double luck, best
    while lacking > 0:
        winner, best = -1, -1
        for i in range(count):
            item = room.order[i]
            luck = room.weights[item] / (scores[item] + 1.0)
            if room.weights[item] > 0 and not room.wanted[item] and luck > best:
                winner, best = item, luck
        if winner < 0:
            return
        room.wanted[winner] = True
        lacking -= units[winner].size


cdef int64_t line_up(
    const Unit* units, Py_ssize_t count, int64_t most, const Scales* room, Selection* chosen
) noexcept nogil:
    """Choose the wanted units, as far as they fit. Returns the tokens of all that are wanted."""
    cdef Py_ssize_t i, wanted = 0
    cdef int64_t ahead = 0
    for i in range(count):
        room.dealt[wanted] = room.order[i]
        wanted += room.wanted[room.order[i]]
    chosen.count = chosen.total = 0
    for i in range(wanted):
        chosen.units[i], chosen.ahead[i] = units[room.dealt[i]], <int32_t>ahead
        ahead += chosen.units[i].size
        if ahead <= most:
            chosen.count, chosen.total = i + 1, ahead
    return ahead
