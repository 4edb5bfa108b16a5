/* Applies one operation of the SIMD layer, named by argv[1], to standard input, and writes the results to standard
 * output. test_simd.py judges them; only the check of memory bounds is done here. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simd/simd.h"

#define GET(x) (fread(&(x), sizeof(x), 1, stdin) == 1)
#define PUT(x) fwrite(&(x), sizeof(x), 1, stdout)
#define CHECK(condition)                                                                                            \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

/* Each step reads one vector for each operand. */
#define OPERATION(name, operands, result)                                                                           \
    if (!strcmp(operation, name)) {                                                                                 \
        for (vec in[3] = {0}; fread(in, sizeof(vec), operands, stdin) == operands;) {                               \
            __attribute__((unused)) vec a = in[0], b = in[1], c = in[2];                                            \
            __auto_type out = result;                                                                               \
            PUT(out);                                                                                               \
        }                                                                                                           \
        return 1;                                                                                                   \
    }
#define UNARY(f) OPERATION(#f, 1, f(a))
#define BINARY(f) OPERATION(#f, 2, f(a, b))
#define COMPARISON(f) OPERATION(#f, 2, vselect(f(a, b), vsplat(1), vsplat(0)))

static int apply(const char *operation) {
    UNARY(vexp) UNARY(vexpm1) UNARY(vlog) UNARY(vlog1p) UNARY(vtanh) UNARY(vsigmoid) UNARY(verf) UNARY(vsin)
    UNARY(vcos) UNARY(vabs) UNARY(vsqrt) UNARY(vfloor) BINARY(vpow) BINARY(vatan2) BINARY(vmax) BINARY(vmin)
    UNARY(vlanes_sum) UNARY(vlanes_prod) UNARY(vlanes_max) UNARY(vlanes_min)
    COMPARISON(vlt) COMPARISON(vle) COMPARISON(veq) COMPARISON(vne)
    OPERATION("vfma", 3, vfma(a, b, c))
    OPERATION("vsplat", 1, vsplat(vfirst(a)))
    OPERATION("relu", 1, vmax(a, vsplat(0)))
    OPERATION("relu_reversed", 1, vmax(vsplat(0), a))
    return 0;
}

/* One writable page between two that fault on any access. */
static char *page;
static size_t page_size;

static void map_page(void) {
    page_size = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 3 * page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    page = pages + page_size;
    CHECK(mprotect(page, page_size, PROT_READ | PROT_WRITE) == 0);
}

/* `load` and `store` must move exactly `count` values of `size` bytes: at either end of the page, and unaligned.
 * `whole` holds 1, 2, ..., LANES in the storage type. */
static __attribute__((noinline)) void check_access(void (*load)(vec *, const void *, int),
                                                   void (*store)(void *, const vec *, int), const void *whole,
                                                   size_t size, int count) {
    const vec values = {FG_EACH_LANE(FG_PLUS, 1)};
    size_t bytes = count * size, offsets[] = {0, size, page_size - bytes - size, page_size - bytes};
    for (int i = 0; i < 4; i++) {
        char *p = page + offsets[i];
        memset(page, 0x5a, page_size);
        store(p, &values, count);
        CHECK(memcmp(p, whole, bytes) == 0);
        vec loaded, expected = vkeep_first(count, values, vsplat(0));
        load(&loaded, p, count);
        CHECK(memcmp(&loaded, &expected, sizeof(vec)) == 0);
        for (int lane = 0; lane < LANES; lane++) CHECK(loaded[lane] == (lane < count ? lane + 1 : 0));
        memset(p, 0x5a, bytes);
        CHECK(page[0] == 0x5a && memcmp(page, page + 1, page_size - 1) == 0);
    }
}

/* A constant count takes other paths than a variable one, in the layer and in the compiler. */
#define CONSTANT(count) ((count) < LANES ? (count) : LANES)
#define EACH_COUNT(f, S)                                                                                            \
    f(S, 1) f(S, 2) f(S, 3) f(S, 4) f(S, 5) f(S, 6) f(S, 7) f(S, 8) f(S, 12) f(S, 15) f(S, 16)
#define ACCESSORS(name, loaded, stored)                                                                             \
    static void load_##name(vec *x, const void *p, __attribute__((unused)) int n) { *x = loaded; }                  \
    static void store_##name(void *p, const vec *x, __attribute__((unused)) int n) { stored; }
#define DEFINE_CONSTANT(S, count)                                                                                   \
    ACCESSORS(S##_##count, vload_part_##S(p, CONSTANT(count)), vstore_part_##S(p, *x, CONSTANT(count)))
#define CHECK_CONSTANT(S, count)                                                                                    \
    if (count <= LANES) check_access(load_##S##_##count, store_##S##_##count, whole, sizeof(S), count);

#define STORAGE(S)                                                                                                  \
    EACH_COUNT(DEFINE_CONSTANT, S)                                                                                  \
    ACCESSORS(S##_part, vload_part_##S(p, n), vstore_part_##S(p, *x, n))                                            \
    ACCESSORS(S##_whole, vload_##S(p), vstore_##S(p, *x))                                                           \
    ACCESSORS(S##_first, vkeep_first(1, vload_splat_##S(p), vsplat(0)), vstore_first_##S(p, *x))                    \
    static int use_##S(const char *operation) {                                                                     \
        S whole[LANES];                                                                                             \
        vec x;                                                                                                      \
        if (!strcmp(operation, "vload_" #S)) {                                                                      \
            while (GET(whole)) x = vload_##S(whole), PUT(x);                                                        \
        } else if (!strcmp(operation, "vload_splat_" #S)) {                                                         \
            while (GET(whole[0])) x = vload_splat_##S(whole), PUT(x);                                               \
        } else if (!strcmp(operation, "vstore_" #S)) {                                                              \
            while (GET(x)) vstore_##S(whole, x), PUT(whole);                                                        \
        } else if (!strcmp(operation, "bounds_" #S)) {                                                              \
            map_page();                                                                                             \
            CHECK(GET(whole));                                                                                      \
            EACH_COUNT(CHECK_CONSTANT, S)                                                                           \
            for (int n = 1; n <= LANES; n++) check_access(load_##S##_part, store_##S##_part, whole, sizeof(S), n);  \
            check_access(load_##S##_whole, store_##S##_whole, whole, sizeof(S), LANES);                             \
            check_access(load_##S##_first, store_##S##_first, whole, sizeof(S), 1);                                 \
            fputs("in bounds", stdout);                                                                             \
        } else {                                                                                                    \
            return 0;                                                                                               \
        }                                                                                                           \
        return 1;                                                                                                   \
    }

STORAGE(real)
#if FG_REAL_BITS == 32
STORAGE(bf16)
STORAGE(f16)
#endif

int main(int argc, char **argv) {
    CHECK(argc > 1);
    const char *operation = argv[1];
    if (apply(operation) || use_real(operation)) return 0;
#if FG_REAL_BITS == 32
    if (use_bf16(operation) || use_f16(operation)) return 0;
#endif
    if (!strcmp(operation, "lanes")) {
        printf("%d", LANES);
    } else if (!strcmp(operation, "vstream_real")) {
        for (vec x, out; GET(x); PUT(out)) {
            vprefetch(NULL);
            vstream_real((real *)&out, x);
            vstream_fence();
        }
    } else if (!strcmp(operation, "vlanes_sums")) {
        real out[LANES];
        for (vec partials[LANES]; GET(partials);)
            for (int n = 1; n <= LANES; n++) vlanes_sums(out, partials, n), PUT(out);
    } else {
        CHECK(!strcmp(operation, "vuniform"));
        for (int64_t seed_edge_first[3]; GET(seed_edge_first);) {
            vec x = vuniform(random_key(seed_edge_first[0], seed_edge_first[1]), (uint32_t)seed_edge_first[2]);
            PUT(x);
        }
    }
    return 0;
}
