# How many targets a sequence gets.

cdef struct Quota:
    double rate
    int64_t least, most, count


cdef Quota quota_for(
    int64_t available, double rate, const Recipe* recipe, Draws draws
) noexcept nogil:
    cdef int64_t most = min(available, recipe.at_most)
    cdef int64_t least = min(recipe.at_least if rate > 0 else 0, most)
    cdef int64_t count = <int64_t>(rate * available + fraction(draws, COUNT))
    return Quota(rate, least, most, min(max(count, least), most))
