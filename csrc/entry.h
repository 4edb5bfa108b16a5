/* The end of every generated kernel: its entry point, and the loop over tiles, too hot for calls through pointers. */
#ifdef FG_DRIVER_LINKED
FG_DRIVER int fg_drive(const fg_call *call, const fg_nests *nests);
#else
#include "driver.h"
#endif

static void sweep_chunk(const fg_call *call, fg_tile *tile, int64_t chunk)
{
    const int64_t *offsets = call->layout->offsets, stop = call->layout->chunks[chunk + 1];
    for (int64_t row = call->layout->chunks[chunk]; row < stop;) {
        tile->first = row;
        tile->origin = offsets[row++];
        if (offsets[row] - tile->origin > FG_SEGMENT) continue;
        const int64_t most = smaller(stop, tile->first + call->block), limit = tile->origin + call->block;
        while (row < most && offsets[row + 1] <= limit) row++;
        tile->last = row;
        row_step(0, call, tile);
        for (int step = 0; step < SWEEPS; step++) {
            sweep(sweep_block, step, call, tile, offsets[row], 1);
            row_step(step + 1, call, tile);
        }
    }
}

/* Returns 0, or 1 if memory ran out. */
int FG_KERNEL(const fg_call *call)
{
    static const fg_nests nests = {SWEEPS, NUM_SUMMED, SUMMED, item_sizes, sweep_block, row_step, sweep_chunk, combine};
    return fg_drive(call, &nests);
}
