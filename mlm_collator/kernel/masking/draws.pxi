# Counter-based randomness: a draw is a hash of the salt, a sequence's tokens and an index.

cdef enum Purpose:
    COUNT, ORDER, ARC, TREATMENT, REPLACEMENT, SPAN_LENGTH, PARITY

ctypedef uint64_t Draws  # a sequence's digest, from which each purpose's key derives

cdef extern from *:
    const uint32_t STEP "0x9E3779B9u"
    const double PER_INTEGER "(1 / 4294967296.0)"  # 2**-32


cdef inline uint32_t mix32(uint32_t bits) noexcept nogil:
    bits = (bits ^ bits >> 16) * 0x7FEB352Du
    bits = (bits ^ bits >> 15) * 0x846CA68Bu
    return bits ^ bits >> 16


cdef inline uint64_t mix64(uint64_t bits) noexcept nogil:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull
    return bits ^ bits >> 31


cdef Draws draws_for(
    const uint32_t* tokens, Py_ssize_t count, uint64_t number, uint64_t salt
) noexcept nogil:
    cdef uint32_t digest
    hash_tokens(tokens, count, &digest)
    return (digest + (number << 32)) ^ salt


cdef vectorised hash_tokens(const uint32_t* tokens, Py_ssize_t count, uint32_t* out) noexcept nogil:
    cdef uint32_t digest = 0, counter = 0
    cdef Py_ssize_t i
    for i in range(count):
        digest += mix32(counter + tokens[i])
        counter += STEP
    out[0] = digest


cdef inline uint32_t key(Draws draws, Purpose purpose) noexcept nogil:
    return <uint32_t>mix64(draws + (<uint64_t>purpose + 1) * 0x9E3779B97F4A7C15ull)


cdef inline double fraction(Draws draws, Purpose purpose) noexcept nogil:
    """The sequence's one uniform number for this purpose."""
    return (key(draws, purpose) >> 7 | 1) / <double>(1 << 25)


cdef inline uint32_t integer(uint32_t key, Py_ssize_t item) noexcept nogil:
    """A uniform integer for an item. No two in a sequence are alike."""
    return mix32(key + <uint32_t>item * STEP)


cdef vectorised integers(uint32_t key, Py_ssize_t count, uint32_t* out) noexcept nogil:
    """`integer` for every item."""
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = mix32(key)
        key += STEP
