/* What a generated kernel is called with. This file is also read by cffi. */
#ifndef FG_CALL_H
#define FG_CALL_H
#include <stdint.h>

enum {
    FG_SEGMENT = 2048, /* a row with more edges is a hub, split into segments of this size; results depend on it */
    FG_PADDING = 64    /* valid entries after the last edge, so that prefetching needs no bound */
};

/* The edges of a graph, grouped by the nodes of one side (the rows). */
typedef struct {
    const int64_t *offsets;
    const int32_t *neighbours;
    const int64_t *edge_ids;     /* the caller's id of each edge; NULL if that is its position */
    const int32_t *row_ids;      /* the node of each row; NULL if that is its position */
    const int64_t *chunks;       /* bounds of row ranges of about equal work */
    const int64_t *hubs;         /* rows with more than FG_SEGMENT edges */
    const int64_t *hub_segments; /* for each hub, the number of segments before it; then their total */
    int64_t num_chunks, num_hubs;
} fg_layout;

typedef struct {
    const fg_layout *layout;
    void *const *buffers;   /* the pass's operands, then its outputs */
    const int64_t *strides; /* elements from item to item; for a sum over nodes or into a table, its size */
    const int64_t *extents; /* of the pass's axes */
    int32_t threads;
    int32_t block;    /* edges per block, at most FG_SEGMENT */
    int32_t prefetch; /* edges to look ahead, at most FG_PADDING */
    int32_t stream;   /* whether wide outputs per node bypass the cache; their vectors must be whole and aligned */
} fg_call;

#endif
