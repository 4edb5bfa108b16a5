#define FG_REAL_BITS 32
#include "bounds.h"
#include "call.h"
#include "simd/simd.h"
#include <string.h>

/* Bernoulli draws as torch makes them on a CPU, a vector at a time. Each takes two words of the Mersenne twister
 * MT19937, the high one first, and succeeds if their lowest 53 bits are under a threshold.
 *
 * extents: the number of draws, the threshold, the bytes of a result (2, 4 or 8), and the bits of a success.
 * buffers: the results, then the generator's state, which is advanced. */
enum { PERIOD = 624, MIDDLE = 397, AHEAD = 4, PAIRS = LANES / 2 };

/* The start of what `Generator.get_state` gives. The next word to be used is number PERIOD + 1 - left. */
typedef struct {
    uint64_t seed;
    int32_t left, seeded;
    uint64_t next, words[PERIOD];
} twister;

typedef uint32_t some_words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t some_pairs __attribute__((vector_size(4 * LANES)));
typedef uint64_t unsigned_pairs __attribute__((vector_size(4 * LANES)));

/* The block that follows the one at `x`. */
FG_INLINE void twist(uint32_t *x)
{
    for (int i = 0; i < PERIOD; i += LANES) {
        const some_words y = (*(some_words *)(x + i) & 0x80000000u) | (*(some_words *)(x + i + 1) & 0x7fffffffu);
        *(some_words *)(x + i + PERIOD) = *(some_words *)(x + i + MIDDLE) ^ (y >> 1) ^ (-(y & 1) & 0x9908b0dfu);
    }
}

FG_INLINE some_pairs successes(const uint32_t *x, int64_t threshold)
{
    some_words y = *(const some_words *)x;
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c5680u;
    y ^= (y << 15) & 0xefc60000u;
    y ^= y >> 18;
    const unsigned_pairs pairs = (unsigned_pairs)y;
    return (some_pairs)((pairs & 0x1fffff) << 32 | pairs >> 32) < threshold;
}

#define FG_DRAW(type)                                                                                  \
    for (int64_t i = 0; i < count; i += PAIRS) {                                                       \
        typedef type results __attribute__((vector_size(sizeof(type) * PAIRS)));                       \
        const results drawn = __builtin_convertvector(successes(x + 2 * i, threshold), results) & (type)bits; \
        if (count - i >= PAIRS) memcpy(out + i * size, &drawn, sizeof drawn);                          \
        else memcpy(out + i * size, &drawn, (size_t)((count - i) * size));                             \
    }

int FG_KERNEL(const fg_call *call)
{
    const int64_t threshold = call->extents[1], size = call->extents[2], bits = call->extents[3];
    char *out = call->buffers[0];
    twister *state = call->buffers[1];
    uint32_t words[(1 + AHEAD) * PERIOD + LANES] = {0};
    for (int i = 0; i < PERIOD; i++) words[i] = (uint32_t)state->words[i];
    int64_t next = PERIOD + 1 - state->left;
    for (int64_t remaining = call->extents[0]; remaining > 0;) {
        const int64_t count = smaller(remaining, AHEAD * PERIOD / 2), end = next + 2 * count;
        int64_t last = 0;
        for (; last + PERIOD < end; last += PERIOD) twist(words + last);
        const uint32_t *x = words + next;
        if (size == 2) FG_DRAW(int16_t)
        if (size == 4) FG_DRAW(int32_t)
        if (size == 8) FG_DRAW(int64_t)
        memmove(words, words + last, PERIOD * sizeof *words);
        next = end - last, out += count * size, remaining -= count;
    }
    for (int i = 0; i < PERIOD; i++) state->words[i] = words[i];
    state->next = (uint64_t)next, state->left = (int32_t)(PERIOD + 1 - next);
    return 0;
}
