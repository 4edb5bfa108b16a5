#include "runtime/launch.h"

enum { PARALLEL_WORK = 1 << 17 }; /* values; less is done before a second thread wakes */

int fg_run_passes(const fg_pass *passes, int count, const fg_layout *const *layouts, const uintptr_t *addresses)
{
    for (int p = 0; p < count; p++) {
        void *buffers[passes[p].num_buffers + 1];
        for (int i = 0; i < passes[p].num_buffers; i++) buffers[i] = (void *)addresses[passes[p].slots[i]];
        fg_call call = passes[p].call;
        call.layout = layouts[p];
        call.buffers = buffers;
        const int64_t rows = call.layout->chunks[call.layout->num_chunks];
        if ((call.layout->offsets[rows] + rows) * passes[p].edge_work <= PARALLEL_WORK) call.threads = 1;
        if (passes[p].kernel(&call)) return 1;
    }
    return 0;
}
