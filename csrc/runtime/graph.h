/* Building a graph's layouts. Edges are two arrays: the sources, then the targets. */
#include <stdint.h>

#include "call.h"

/* Copy the two rows of `count` ids, of `bytes` (4 or 8) each, at the address `ids`.
 * Returns the first position whose id is outside [0, its row's limit), or -1. */
int64_t fg_copy_ids(uintptr_t ids, int bytes, int64_t count, const int64_t limits[2], int32_t *copy, int threads);

/* Whether the ids still equal a copy. */
int fg_same_ids(uintptr_t ids, int bytes, int64_t count, const int32_t *copy, int threads);

/* Cut the rows into at most `most` chunks of about equal work, and list the hubs. Their arrays lie in `room`, which
 * has most + 2 * most_hubs + 6 entries. */
void fg_share_work(fg_layout *layout, int64_t num_rows, int64_t most, int64_t most_hubs, int64_t *room);

/* A small graph's whole layout in one piece of memory, at the start of which it stands. `edges` has the sources and
 * then the targets; `side` is 1 to group them by target. Returns the number of edges, or with no `room` its size. */
int64_t fg_pack_layout(const int32_t *edges, int64_t count, int side, int64_t num_rows, int64_t loops, int64_t most,
                       fg_layout *room);

/* Copy a layout with its rows in the given order. `edge_ids` may be NULL for positions, `new_edge_ids` to skip them. */
void fg_reorder_rows(const int64_t *offsets, const int32_t *neighbours, const int64_t *edge_ids, const int32_t *order,
                     int64_t num_rows, int64_t *new_offsets, int32_t *new_neighbours, int64_t *new_edge_ids);

/* Copy `bytes` of each row between buffers whose rows are a stride of bytes apart. */
void fg_copy_rows(const char *from, int64_t from_stride, char *to, int64_t to_stride, int64_t rows, int64_t bytes,
                  int threads);
