/* Label propagation: in each round, every node takes the label that is most common among a sample of its
 * neighbours. A cap on a label's size stops one label from flooding the graph. A fixed number of rounds makes the
 * time linear in the number of edges. */
#include "runtime/communities.h"

#include <stdlib.h>

enum { ROUNDS = 8, SAMPLE = 48, SETTLED = 200 /* stop once fewer than one node in this many moves */ };

static uint32_t scramble(uint32_t x)
{
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    return (x ^ (x >> 15)) * 0x846ca68bU;
}

typedef struct {
    int32_t size, votes;
} label_state;

static int64_t propagate(const int64_t *offsets, const int32_t *neighbours, int64_t num_nodes, int64_t largest,
                         uint32_t round, int32_t *labels, label_state *states)
{
    int64_t moved = 0;
    for (int64_t node = 0; node < num_nodes; node++) {
        const int64_t degree = offsets[node + 1] - offsets[node], step = degree / SAMPLE + 1;
        int32_t seen[SAMPLE];
        int count = 0;
        for (int64_t e = round % step; e < degree; e += step) seen[count++] = labels[neighbours[offsets[node] + e]];
        for (int i = 0; i < count; i++) states[seen[i]].votes++;

        const int32_t own = labels[node];
        int32_t best = own;
        uint64_t best_score = 0;
        for (int i = 0; i < count; i++) {
            label_state *state = &states[seen[i]];
            /* Ties fall at random, or low ids would win everywhere. */
            const uint64_t score = (uint64_t)state->votes << 32 | scramble(seen[i] ^ scramble(node + round));
            const int better = score > best_score && state->votes && (seen[i] == own || state->size < largest);
            best = better ? seen[i] : best;
            best_score = better ? score : best_score;
            state->votes = 0;
        }
        moved += best != own;
        states[own].size--;
        states[best].size++;
        labels[node] = best;
    }
    return moved;
}

double fg_community_order(const int64_t *offsets, const int32_t *neighbours, int64_t num_nodes, int64_t largest,
                          int32_t *order)
{
    int32_t *labels = malloc((num_nodes + 1) * sizeof *labels);
    label_state *states = malloc((num_nodes + 1) * sizeof *states);
    if (!labels || !states) {
        free(labels), free(states);
        return -1;
    }
    for (int64_t node = 0; node < num_nodes; node++) {
        labels[node] = (int32_t)node;
        states[node] = (label_state){.size = 1};
    }
    for (uint32_t round = 0; round < ROUNDS; round++)
        if (propagate(offsets, neighbours, num_nodes, largest, round, labels, states) <= num_nodes / SETTLED) break;

    /* A counting sort by label, with `votes` as each label's next position. */
    for (int64_t label = 0, position = 0; label < num_nodes; position += states[label++].size)
        states[label].votes = (int32_t)position;
    int64_t inside = 0;
    for (int64_t node = 0; node < num_nodes; node++) {
        order[states[labels[node]].votes++] = (int32_t)node;
        for (int64_t e = offsets[node]; e < offsets[node + 1]; e++) inside += labels[neighbours[e]] == labels[node];
    }
    free(labels), free(states);
    return offsets[num_nodes] ? (double)inside / offsets[num_nodes] : 0;
}
