# The numbers that the algorithm follows.

cdef struct Recipe:
    double mask_share, random_share
    bint exact
    int64_t at_least, at_most
    const int64_t* span_lengths  # a uniform 16-bit number -> words. NULL unless the units are spans
    int64_t shortest_span


cdef bint read_recipe(Recipe* out, recipe, span_lengths) except -1:
    out.mask_share, out.random_share = recipe.mask_share, recipe.random_share
    out.exact, out.at_least = recipe.exact, recipe.at_least
    out.at_most = INT64_MAX if recipe.at_most is None else recipe.at_most
    out.shortest_span = 1 if span_lengths is None else recipe.spans.shortest
    if not is_plain_or_none(span_lengths, cnp.NPY_INT64, 1 << 16):
        return False
    out.span_lengths = <int64_t*>data(span_lengths)
    return out.at_least >= 0 and out.at_most >= 0 and out.shortest_span >= 1
