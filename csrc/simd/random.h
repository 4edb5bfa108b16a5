/* Counter-based random numbers: a value depends only on seed, edge and position, so that a backward pass,
 * another target and the torch reference all see the same ones. */

typedef uint32_t random_words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));

/* Chris Wellons's integer hash "lowbias32", in place, on a word or a vector of words. */
#define FG_MIX(x) (x ^= x >> 16, x *= 0x7feb352du, x ^= x >> 15, x *= 0x846ca68bu, x ^= x >> 16)

FG_INLINE uint32_t random_key(int64_t seed, int64_t edge) {
    uint32_t key = (uint32_t)seed ^ (uint32_t)edge;
    FG_MIX(key);
    key += (uint32_t)((uint64_t)seed >> 32) + (uint32_t)((uint64_t)edge >> 32);
    FG_MIX(key);
    return key;
}

/* Values first, first + 1, ... of the key's stream: uniform on [0, 1), with 24 bits in both precisions. */
FG_INLINE vec vuniform(uint32_t key, uint32_t first) {
    const uint32_t step = 0x9e3779b9u;
    random_words x = (random_words){FG_EACH_LANE(FG_PLUS, 1)} * step + (key + first * step);
    FG_MIX(x);
    return __builtin_convertvector((signed_words)(x >> 8), vec) * (real)0x1p-24;
}
