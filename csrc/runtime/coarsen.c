#include "runtime/coarsen.h"

#include <math.h>
#include <stdlib.h>

int64_t fg_cluster(const int64_t *offsets, const int32_t *neighbours, const int32_t *order, int64_t num_nodes,
                   int64_t most_edges, int32_t *cluster, int32_t *members)
{
    int32_t count = 0;
    for (int64_t node = 0; node < num_nodes; node++) cluster[node] = -1;
    for (int64_t i = 0; i < num_nodes; i++) {
        const int32_t centre = order[i];
        if (cluster[centre] >= 0) continue;
        cluster[*members++ = centre] = count;
        for (int64_t e = offsets[centre]; e < offsets[centre + 1]; e++) {
            const int32_t node = neighbours[e];
            if (cluster[node] < 0 && offsets[node + 1] - offsets[node] <= most_edges) cluster[*members++ = node] = count;
        }
        count++;
    }
    return count;
}

int64_t fg_contract(const int64_t *offsets, const int32_t *neighbours, const int32_t *cluster, const int32_t *members,
                    int64_t num_nodes, int32_t *seen, int32_t *sources, int32_t *targets)
{
    int64_t count = 0;
    for (int64_t node = 0; node < num_nodes; node++) seen[cluster[node]] = -1;
    for (int64_t i = 0; i < num_nodes; i++) {
        const int32_t target = cluster[members[i]];
        seen[target] = target;
        /* Written always and kept only if new: the branch would be unpredictable. */
        for (int64_t e = offsets[members[i]]; e < offsets[members[i] + 1]; e++) {
            const int32_t source = cluster[neighbours[e]];
            sources[count] = source;
            targets[count] = target;
            count += seen[source] != target;
            seen[source] = target;
        }
    }
    return count;
}

/* One hash function, which is the best for estimating sizes. A filter saturates at a few thousand neighbours. */
enum { WORDS = 16, BITS = 64 * WORDS };
typedef uint64_t filter[WORDS];

static void insert(filter bits, uint64_t node)
{
    node = (node + 1) * 0x9e3779b97f4a7c15ULL;
    const uint64_t bit = (node ^ node >> 32) * 0xd6e8feb86659fd93ULL >> 54;
    bits[bit >> 6] |= 1ULL << (bit & 63);
}

static int set_in_either(const filter a, const filter b)
{
    int count = 0;
    for (int word = 0; word < WORDS; word++) count += __builtin_popcountll(a[word] | b[word]);
    return count;
}

int fg_bloom_jaccard(const int64_t *offsets, const int32_t *neighbours, int64_t num_nodes, float *similarity, int threads)
{
    filter *filters = calloc(num_nodes + 1, sizeof *filters);
    float *sizes = malloc((num_nodes + 1) * sizeof *sizes), members[BITS + 1];
    const int failed = !filters || !sizes;
    /* The number of members that sets this many bits, on average. */
    for (int set = 0; set <= BITS; set++) members[set] = -BITS * log1pf(-fminf(set, BITS - 0.5f) / BITS);
    (void)threads;
#pragma omp parallel num_threads(threads)
    if (!failed) {
#pragma omp for schedule(dynamic, 256)
        for (int64_t node = 0; node < num_nodes; node++) {
            insert(filters[node], node);
            for (int64_t e = offsets[node]; e < offsets[node + 1]; e++) insert(filters[node], neighbours[e]);
            sizes[node] = members[set_in_either(filters[node], filters[node])];
        }
#pragma omp for schedule(dynamic, 256)
        for (int64_t node = 0; node < num_nodes; node++)
            for (int64_t e = offsets[node]; e < offsets[node + 1]; e++) {
                const float either = members[set_in_either(filters[node], filters[neighbours[e]])];
                similarity[e] = fmaxf(sizes[node] + sizes[neighbours[e]] - either, 0) / either;
            }
    }
    free(filters), free(sizes);
    return failed;
}
