#include "runtime/batches.h"

#include <stdlib.h>
#include <string.h>

enum { CHUNK_ROWS = 32 };

int fg_update_in_batches(fg_update update, fg_call call, void **buffers, int64_t batch_rows, const int64_t *sample_ids,
                         int64_t num_samples)
{
    const fg_layout *whole = call.layout;
    const int64_t most_chunks = batch_rows / CHUNK_ROWS + 2;
    int64_t *chunks = malloc((most_chunks + 2 * whole->num_hubs + 1) * sizeof *chunks);
    if (!chunks) return 1;
    int64_t *hubs = chunks + most_chunks, *segments = hubs + whole->num_hubs, next_hub = 0;
    fg_layout part = {.neighbours = whole->neighbours, .chunks = chunks, .hubs = hubs, .hub_segments = segments};
    call.layout = &part;
    call.buffers = buffers;

    int failed = 0;
    for (int64_t first = 0; first < update.num_rows && !failed; first += batch_rows) {
        const int64_t rows = update.num_rows - first < batch_rows ? update.num_rows - first : batch_rows;
        part.offsets = whole->offsets + first;
        for (part.num_chunks = 0; part.num_chunks * CHUNK_ROWS < rows; part.num_chunks++)
            chunks[part.num_chunks] = part.num_chunks * CHUNK_ROWS;
        chunks[part.num_chunks] = rows;
        const int64_t segments_before = whole->hub_segments[next_hub];
        for (part.num_hubs = segments[0] = 0; next_hub < whole->num_hubs && whole->hubs[next_hub] < first + rows;) {
            hubs[part.num_hubs] = whole->hubs[next_hub] - first;
            segments[++part.num_hubs] = whole->hub_segments[++next_hub] - segments_before;
        }

        for (int64_t i = 0; i < num_samples; i++)
            memcpy((char *)buffers[update.samples] + i * update.row_bytes, update.state + *sample_ids++ * update.row_bytes,
                   update.row_bytes);
        buffers[update.own] = update.state + first * update.row_bytes;
        failed = update.kernel(&call);
        char *own = buffers[update.own], *output = buffers[update.output];
#pragma omp parallel for num_threads(call.threads)
        for (int64_t row = 0; row < (failed ? 0 : rows); row++)
            memcpy(own + row * update.row_bytes, output + row * update.row_bytes, update.row_bytes);
    }
    free(chunks);
    return failed;
}
