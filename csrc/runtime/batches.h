#include <stdint.h>

#include "call.h"

/* A kernel that computes new rows of `state` from the old ones, and where its operands stand in the call. */
typedef struct {
    int (*kernel)(const void *);
    int own, samples, output; /* buffers: the state at the targets, the sampled rows, and the result */
    char *state;
    int64_t num_rows, row_bytes;
} fg_update;

/* Run the kernel on each batch of consecutive rows in turn, and copy its result into the state before the next.
 * Batch b first gathers the rows sample_ids[b * num_samples...] into the samples' buffer. `call` has the whole
 * graph's layout, and buffers with room for one batch's samples and result. Returns 0, or 1 if memory ran out. */
int fg_update_in_batches(fg_update update, fg_call call, void **buffers, int64_t batch_rows, const int64_t *sample_ids,
                         int64_t num_samples);
