/* Runs a generated kernel's nests over a graph, on several threads and without atomics.
 *
 * Threads take chunks of rows. Small rows are gathered into tiles of at most one block of edges; a longer row is a
 * tile of its own, swept block by block with its accumulators carried along. So every row is summed in edge order.
 * A hub is cut into fixed segments that any thread may take, and their accumulators are combined in order.
 * Sums over all rows go through one partial sum for each of a fixed number of groups. Nothing in a result depends
 * on the number of threads or on the block size.
 *
 * This code is the same for all kernels of a precision, so it can be compiled once: see prelude.h. */
#include "kernel.h"
#include "product.h"

enum {
    PARTIAL_VALUES = 1 << 20, /* large sums get fewer groups, to stay near this much memory */
    FEWEST_GROUPS = 8,
    MOST_GROUPS = 256,
    FEW_CHUNKS = 32,
    SUMS_AT_ONCE = 256
};

typedef struct {
    const fg_call *call;
    const fg_nests *nests;
    fg_sizes sizes;
    real *hub_rows, *segment_carry, *segment_kept; /* hubs are spread over threads, so their scratch is shared */
    real *partials;
    int64_t groups, *partial_starts;
} fg_job;

typedef void (*fg_work)(const fg_job *job, fg_tile *tile, int64_t item, int step);

/* Whole cache lines, and a vector to spare: nests may store whole vectors at the end of an array. */
static int64_t padded(int64_t items) { return (items + 31) / 16 * 16; }

static real *allocate(int64_t values, int *failed)
{
    void *memory = NULL;
    if (values && posix_memalign(&memory, 64, padded(values) * sizeof(real))) __atomic_store_n(failed, 1, __ATOMIC_RELAXED);
    return memory;
}

static void run_chunk(const fg_job *job, fg_tile *tile, int64_t chunk, int unused)
{
    (void)unused;
    job->nests->chunk(job->call, tile, chunk);
}

static fg_tile hub_tile(const fg_job *job, fg_tile tile, int64_t hub, int64_t segment)
{
    const fg_layout *layout = job->call->layout;
    tile.first = layout->hubs[hub];
    tile.last = tile.first + 1;
    tile.origin = layout->offsets[tile.first] + (segment - layout->hub_segments[hub]) * FG_SEGMENT;
    tile.rows_items = padded(1);
    if (job->hub_rows) tile.rows = job->hub_rows + hub * tile.rows_items * job->sizes.rows;
    if (job->segment_carry) tile.carry = job->segment_carry + segment * padded(job->sizes.carry);
    if (job->segment_kept) tile.kept = job->segment_kept + segment * tile.kept_items * job->sizes.kept;
    return tile;
}

static void run_segment(const fg_job *job, fg_tile *own, int64_t segment, int step)
{
    const fg_layout *layout = job->call->layout;
    int64_t hub = 0;
    for (int64_t after = layout->num_hubs; after - hub > 1;) {
        const int64_t middle = (hub + after) / 2;
        *(layout->hub_segments[middle] <= segment ? &hub : &after) = middle;
    }
    fg_tile tile = hub_tile(job, *own, hub, segment);
    sweep(job->nests->sweep_block, step, job->call, &tile, smaller(tile.origin + FG_SEGMENT, layout->offsets[tile.last]), 0);
}

/* Finish the sweep before `step`, as a last block with no edges, and run the row step. */
static void run_hub(const fg_job *job, fg_tile *own, int64_t hub, int step)
{
    const int64_t *segments = job->call->layout->hub_segments;
    fg_tile tile = hub_tile(job, *own, hub, segments[hub]);
    if (step > 0) {
        for (int64_t later = segments[hub] + 1; later < segments[hub + 1]; later++)
            job->nests->combine(step - 1, job->call, tile.carry, hub_tile(job, tile, hub, later).carry);
        tile.begin = tile.end = tile.origin;
        tile.resume = tile.finish = 1;
        job->nests->sweep_block(step - 1, job->call, &tile);
    }
    job->nests->row_step(step, job->call, &tile);
}

static void run_group(const fg_job *job, fg_tile *tile, fg_work work, int64_t count, int step, int64_t group, int64_t groups)
{
    const int num_summed = job->nests->num_summed;
    for (int i = 0; i < num_summed; i++)
        tile->partials[i] = job->partials + group * job->partial_starts[num_summed] + job->partial_starts[i];
    for (int64_t item = group * count / groups; item < (group + 1) * count / groups; item++) work(job, tile, item, step);
    if (job->call->stream) vstream_fence();
}

/* Share `count` items among the team, and wait for all of them. A few are dealt out in order, as torch deals out rows,
 * so that each core finds most of its rows in its own cache. */
static __attribute__((noinline)) void share(const fg_job *job, fg_tile *tile, fg_work work, int64_t count, int step)
{
    const int64_t groups = job->nests->num_summed > 0 ? job->groups : count;
    if (work == run_chunk && count <= FEW_CHUNKS) {
#pragma omp for schedule(static)
        for (int64_t group = 0; group < groups; group++) run_group(job, tile, work, count, step, group, groups);
    } else {
#pragma omp for schedule(dynamic)
        for (int64_t group = 0; group < groups; group++) run_group(job, tile, work, count, step, group, groups);
    }
}

static void run_thread(const fg_job *job, int *failed)
{
    const fg_layout *layout = job->call->layout;
    const fg_sizes sizes = job->sizes;
    real *partials[job->nests->num_summed + 1];
    fg_tile tile = {.partials = partials, .kept_items = padded(FG_SEGMENT)};
    tile.rows_items = tile.block_items = padded(job->call->block);
    tile.rows = allocate(tile.rows_items * sizes.rows, failed);
    tile.carry = allocate(sizes.carry, failed);
    tile.kept = allocate(tile.kept_items * sizes.kept, failed);
    tile.block = allocate(tile.block_items * sizes.block, failed);
    tile.packed = allocate(sizes.packed, failed);
#pragma omp barrier
    if (!*failed) {
        job->nests->row_step(PACK, job->call, &tile);
        share(job, &tile, run_chunk, layout->num_chunks, 0);
        for (int step = 0; layout->num_hubs && step <= job->nests->sweeps; step++) {
            share(job, &tile, run_hub, layout->num_hubs, step);
            if (step < job->nests->sweeps) share(job, &tile, run_segment, layout->hub_segments[layout->num_hubs], step);
        }
    }
    free(tile.rows), free(tile.carry), free(tile.kept), free(tile.block), free(tile.packed);
}

static void add_partials(const fg_job *job)
{
    const int num_summed = job->nests->num_summed, *summed = job->nests->summed;
    for (int i = 0; i < num_summed; i++) {
        real *out = job->call->buffers[summed[i]];
        const int64_t count = job->call->strides[summed[i]];
#pragma omp parallel for num_threads(job->call->threads) if (count * job->groups > PARTIAL_VALUES / 16)
        for (int64_t first = 0; first < count; first += SUMS_AT_ONCE) {
            double sums[SUMS_AT_ONCE] = {0};
            const int64_t size = smaller(SUMS_AT_ONCE, count - first);
            for (int64_t group = 0; group < job->groups; group++) {
                const real *partial = job->partials + group * job->partial_starts[num_summed] + job->partial_starts[i];
                for (int64_t k = 0; k < size; k++) sums[k] += partial[first + k];
            }
            for (int64_t k = 0; k < size; k++) out[first + k] = (real)sums[k];
        }
    }
}

FG_DRIVER int fg_drive(const fg_call *given, const fg_nests *nests)
{
    const int num_summed = nests->num_summed, *summed = nests->summed;
    fg_call rounded = *given, *call = &rounded;
    rounded.block = (given->block + FG_GROUP - 1) / FG_GROUP * FG_GROUP;
    const fg_layout *layout = call->layout;
    const int64_t segments = layout->hub_segments[layout->num_hubs];
    int failed = 0;
    int64_t partial_starts[num_summed + 1];
    partial_starts[0] = 0;
    fg_job job = {.call = call, .nests = nests, .sizes = nests->item_sizes(call), .partial_starts = partial_starts};
    job.hub_rows = allocate(layout->num_hubs * padded(1) * job.sizes.rows, &failed);
    job.segment_carry = allocate(segments * padded(job.sizes.carry), &failed);
    job.segment_kept = allocate(segments * padded(FG_SEGMENT) * job.sizes.kept, &failed);
    for (int i = 0; i < num_summed; i++) partial_starts[i + 1] = partial_starts[i] + padded(call->strides[summed[i]]);
    if (num_summed > 0) {
        const int64_t values = partial_starts[num_summed];
        job.groups = smaller(larger(PARTIAL_VALUES / larger(values, 1), FEWEST_GROUPS), MOST_GROUPS);
        job.groups = smaller(job.groups, larger(layout->num_chunks, segments));
        job.partials = allocate(job.groups * values, &failed);
        if (job.partials) memset(job.partials, 0, job.groups * values * sizeof(real));
    }
#pragma omp parallel num_threads(call->threads)
    run_thread(&job, &failed);
    if (!failed) add_partials(&job);
    free(job.hub_rows), free(job.segment_carry), free(job.segment_kept), free(job.partials);
    return failed;
}
