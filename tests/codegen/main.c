/* Runs one generated kernel, included as KERNEL_FILE, on a call read from standard input.
 *
 * The input is a series of arrays, each after its size in bytes: settings, the layout's seven, strides, extents,
 * then the buffers. The output is the buffers. Every array has its exact size, between guard bytes. */
#define FG_KERNEL kernel
#include KERNEL_FILE

#include <assert.h>
#include <stdio.h>
#ifdef WITH_SANITIZERS
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(at, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(at, size) ((void)0)
#endif

enum { GUARD = 256, PATTERN = 0xFF /* a NaN, or an index of -1 */, FIRST_BUFFER = 10, MOST_ARRAYS = 256 };

static void *arrays[MOST_ARRAYS];
static int64_t sizes[MOST_ARRAYS];

static int read_arrays(void)
{
    int count = 0;
    for (int64_t size; fread(&size, sizeof size, 1, stdin) == 1; count++) {
        void *memory;
        assert(count < MOST_ARRAYS && posix_memalign(&memory, 64, size + 2 * GUARD) == 0);
        char *at = arrays[count] = (char *)memset(memory, PATTERN, size + 2 * GUARD) + GUARD;
        sizes[count] = size;
        assert(fread(at, 1, size, stdin) == (size_t)size);
        ASAN_POISON_MEMORY_REGION(at - GUARD, GUARD);
        ASAN_POISON_MEMORY_REGION(at + size, GUARD);
    }
    return count;
}

static void *or_null(int array) { return sizes[array] ? arrays[array] : NULL; }

int main(void)
{
    const int count = read_arrays();
    const int64_t *settings = arrays[0];
    const fg_layout layout = {
        .offsets = arrays[1], .neighbours = arrays[2], .edge_ids = or_null(3), .row_ids = or_null(4),
        .chunks = arrays[5], .hubs = arrays[6], .hub_segments = arrays[7],
        .num_chunks = sizes[5] / 8 - 1, .num_hubs = sizes[6] / 8,
    };
    const fg_call call = {
        .layout = &layout, .strides = arrays[8], .extents = arrays[9], .buffers = arrays + FIRST_BUFFER,
        .threads = 1, .block = settings[0], .prefetch = settings[1],
    };
    assert(kernel(&call) == 0);
    for (int i = 0; i < count; i++) {
        const unsigned char *at = arrays[i];
        ASAN_UNPOISON_MEMORY_REGION(at - GUARD, sizes[i] + 2 * GUARD);
        for (int k = 0; k < GUARD; k++) assert(at[-1 - k] == PATTERN && at[sizes[i] + k] == PATTERN);
        if (i >= FIRST_BUFFER) fwrite(at, 1, sizes[i], stdout);
    }
    return 0;
}
