#include <stdint.h>

/* What a step's last instruction does. Each thread waits for its own loads and stores, but not for its DMA requests. */
#define FG_PIUMA_COMPUTE 0
#define FG_PIUMA_LOAD 1
#define FG_PIUMA_FILL 2 /* a load through the pipeline's cache, which needs a free line buffer */
#define FG_PIUMA_STORE 3
#define FG_PIUMA_FENCE 4 /* waits for all of the thread's DMA requests */
#define FG_PIUMA_DMA_LOCAL 5
#define FG_PIUMA_DMA_READ 6
#define FG_PIUMA_DMA_WRITE 7

/* Which item of its array a step touches. */
#define FG_PIUMA_AT_START 0
#define FG_PIUMA_AT_ROW 1
#define FG_PIUMA_AT_EDGE 2
#define FG_PIUMA_AT_NEIGHBOUR 3
#define FG_PIUMA_AT_PROBE 4

/* The parts of a thread's script. */
#define FG_PIUMA_CORE_START 0 /* in each core's first thread only, like CORE_END */
#define FG_PIUMA_SEARCH 1     /* for each probe of the binary search for the first row */
#define FG_PIUMA_ROW_START 2
#define FG_PIUMA_EDGE 3
#define FG_PIUMA_ROW_END 4
#define FG_PIUMA_CORE_END 5
#define FG_PIUMA_PARTS 6

/* Where a thread's cycles go. Steps name further accounts, for their own waiting. */
#define FG_PIUMA_EXECUTING 0
#define FG_PIUMA_PIPELINE 1
#define FG_PIUMA_ACCOUNTS 16

/* Times are in cycles, and rates in bytes per cycle. */
typedef struct {
    int64_t cores, pipelines, threads, instruction_cycles, line_fills;
    int64_t die_cores, mesh_columns, hyperx_dies, hop_cycles, link_cycles;
    int64_t word_bytes, line_bytes, dma_queue, dma_window;
    double dram_rate, dram_latency, atomic_passes, link_rate, dma_rate, dma_setup;
} fg_piuma_machine;

/* Moves `bytes` from `base + item * stride` on, `chunk` at a time, and issues `instructions` for each chunk. */
typedef struct {
    int64_t action, at, atomic, account, instructions, base, stride, bytes, chunk;
    int64_t interleave; /* contiguous bytes of its array in one slice */
} fg_piuma_step;

/* Work is counted in items: a row has one for each edge, and one if it has none. Row r starts at item `starts[r]`.
 * Thread t takes the items from `first[t]` up to `last[t]`, and part p the steps from `parts[p]` to `parts[p + 1]`. */
typedef struct {
    const int64_t *offsets, *starts, *first, *last, *parts;
    const int32_t *neighbours;
    const fg_piuma_step *steps;
    int64_t num_rows;
} fg_piuma_launch;

typedef struct {
    double cycles;
    double requested_read, requested_written; /* bytes, counted as threads ask for them */
    double served_read, served_written;       /* the same bytes, counted as slices serve them */
    double slice_busy, busiest_slice, engine_busy, link_bytes, instructions;
    double spent[FG_PIUMA_ACCOUNTS], waits[FG_PIUMA_ACCOUNTS]; /* cycles of all threads, and how many waits */
} fg_piuma_counters;

/* NULL if memory ran out. The launch's arrays must outlive the simulation. */
void *fg_piuma_create(const fg_piuma_machine *machine, const fg_piuma_launch *launch);

/* Handles about `events` events, so that the caller stays interruptible. Returns 1 at the end, with `counters` set. */
int fg_piuma_advance(void *simulation, int64_t events, fg_piuma_counters *counters);

void fg_piuma_destroy(void *simulation);
