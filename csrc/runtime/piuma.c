/* A discrete-event simulator of PIUMA. Every thread follows one script over its share of a graph's edges.
 *
 * Pipelines, DRAM slices and each die's links serve in order of arrival, so each is just the time at which it is
 * next free. For a pipeline that order is round robin, since a thread has one instruction in flight. Threads, DMA
 * engines and memory requests wait for their next event in a calendar with a list for each cycle. */
#include "runtime/piuma.h"

#include <stdlib.h>

#include "bounds.h"

#define HORIZON 8192 /* cycles in the calendar; a later event is carried forward */
#define LONG_RUN 64  /* of instructions; it takes its turns in bursts, which changes their order but not their rate */
#define BURST 16

enum stage { THREAD_READY, THREAD_ACTS, ENGINE_FREE, AT_LINK, AT_SLICE, RETURNED };

typedef struct event {
    struct event *next;
    int64_t time;
    enum stage stage;
} event;

typedef struct {
    event *head, *tail;
} waiters;

typedef struct {
    event event;
    int32_t core, pipeline, part;
    const fg_piuma_step *step;
    int64_t left, moved; /* of the step: instructions before it acts, and bytes done */
    int64_t item, last, row, edge, low, high;
    int64_t since, pending; /* when its wait began; its DMA requests that have not ended */
    int fenced;
} thread;

typedef struct {
    event event;
    thread *owner;
    const fg_piuma_step *step;
    int64_t bytes, trip;
    int32_t slice, crosses; /* whether it leaves the die */
} request;

typedef struct {
    thread *owner;
    const fg_piuma_step *step;
    int64_t address, left;
} descriptor;

typedef struct {
    int64_t free_at, fills;
    waiters blocked;
} pipeline;

typedef struct {
    event event;
    descriptor *queue;
    int64_t head, count, in_flight; /* the last in bytes */
    enum { IDLE, BUSY, STARVED } state; /* a starved engine waits for room in its window */
    double engine_free_at, slice_free_at, slice_busy, link_free_at;
    waiters blocked;
    int32_t die, x, y;
} core;

typedef struct {
    fg_piuma_machine m;
    fg_piuma_launch launch;
    fg_piuma_counters counted;
    int64_t now, scheduled;
    event *calendar[HORIZON], *spare;
    uint64_t occupied[HORIZON / 64];
    thread *threads;
    pipeline *pipelines;
    core *cores;
    descriptor *descriptors;
    request *requests;
} simulation;

/* The first whole cycle from `time` on, forgiving the rounding of sums. */
static int64_t cycle_of(double time) { return (int64_t)(time + 0.9999); }

/* Occupies a server from `from` or when it is free, and returns the end. */
static double occupy(double *free_at, double from, double cycles)
{
    return *free_at = (*free_at > from ? *free_at : from) + cycles;
}

static void schedule(simulation *s, event *e, enum stage stage, int64_t time)
{
    const uint64_t slot = (uint64_t)smaller(time, s->now + HORIZON - 1) % HORIZON;
    *e = (event){s->calendar[slot], time, stage};
    s->calendar[slot] = e;
    s->occupied[slot / 64] |= 1ull << slot % 64;
    s->scheduled++;
}

static void block(waiters *list, thread *t)
{
    t->event.next = NULL;
    *(list->head ? &list->tail->next : &list->head) = &t->event;
    list->tail = &t->event;
}

static thread *unblock(waiters *list)
{
    event *first = list->head;
    if (first) list->head = first->next;
    return (thread *)first;
}

/* The network and memory. */

/* Blocks go round the slices. Each round starts at a hashed slice, so that no stride of addresses favours one. */
static int32_t slice_of(const simulation *s, const fg_piuma_step *step, uint64_t address)
{
    const uint64_t block = address / step->interleave;
    return (block + (block / s->m.cores * 0x9E3779B97F4A7C15ull >> 40)) % s->m.cores;
}

/* A die is a mesh. Between dies a message takes a hop at each end, and a link per differing HyperX coordinate. */
static int64_t trip_cycles(const simulation *s, const core *from, const core *to)
{
    if (from->die == to->die) return (abs(from->x - to->x) + abs(from->y - to->y)) * s->m.hop_cycles;
    const int32_t radix = s->m.hyperx_dies;
    int64_t links = 0;
    int32_t a = from->die, b = to->die;
    for (; a >= radix || b >= radix; a /= radix, b /= radix) links += a % radix != b % radix;
    return 2 * s->m.hop_cycles + (links + (a != b)) * s->m.link_cycles;
}

static int writes(const fg_piuma_step *step)
{
    return step->action == FG_PIUMA_STORE || step->action == FG_PIUMA_DMA_WRITE;
}

static void submit(simulation *s, thread *t, const fg_piuma_step *step, int64_t address, int64_t bytes, int64_t time)
{
    request *r = (request *)s->spare;
    s->spare = r->event.next;
    const int32_t slice = slice_of(s, step, address);
    const core *from = &s->cores[t->core], *to = &s->cores[slice];
    *r = (request){{0}, t, step, bytes, trip_cycles(s, from, to), slice, from->die != to->die};
    if (r->crosses && writes(step))
        schedule(s, &r->event, AT_LINK, time);
    else
        schedule(s, &r->event, AT_SLICE, time + r->trip);
}

/* Data leaves a die through its ports: a write's on the way out, and a read's on the way back. */
static void cross(simulation *s, request *r)
{
    const int32_t die = s->cores[writes(r->step) ? r->owner->core : r->slice].die;
    const double sent = occupy(&s->cores[die].link_free_at, s->now, r->bytes / s->m.link_rate);
    s->counted.link_bytes += r->bytes;
    schedule(s, &r->event, writes(r->step) ? AT_SLICE : RETURNED, cycle_of(sent) + r->trip);
}

static void serve(simulation *s, request *r)
{
    core *home = &s->cores[r->slice];
    const int64_t word = s->m.word_bytes, rounded = (r->bytes + word - 1) / word * word;
    const double cycles = rounded * (r->step->atomic ? s->m.atomic_passes : 1) / s->m.dram_rate;
    const int64_t done = cycle_of(occupy(&home->slice_free_at, s->now, cycles) + s->m.dram_latency);
    home->slice_busy += cycles;
    *(writes(r->step) ? &s->counted.served_written : &s->counted.served_read) += r->bytes;
    if (r->crosses && !writes(r->step))
        schedule(s, &r->event, AT_LINK, done);
    else
        schedule(s, &r->event, RETURNED, done + r->trip);
}

/* A thread's script. */

static int64_t probe_of(const thread *t) { return (t->low + t->high) / 2; }

static void narrow_search(const simulation *s, thread *t)
{
    const int64_t probe = probe_of(t);
    *(s->launch.starts[probe] <= t->item ? &t->low : &t->high) = probe;
}

/* The part that follows the one that has ended; FG_PIUMA_PARTS at the end of the script. */
static int32_t next_part(const simulation *s, thread *t)
{
    const fg_piuma_launch *l = &s->launch;
    const int leads = t == &s->threads[t->core * s->m.pipelines * s->m.threads];
    switch (t->part) {
    case FG_PIUMA_SEARCH: narrow_search(s, t); /* fall through */
    case FG_PIUMA_CORE_START:
        if (t->item == t->last) break;
        t->row = t->low;
        return t->high - t->low > 1 ? FG_PIUMA_SEARCH : FG_PIUMA_ROW_START;
    case FG_PIUMA_ROW_START:
        t->edge = l->offsets[t->row] + t->item - l->starts[t->row];
        if (t->edge < l->offsets[t->row + 1]) return FG_PIUMA_EDGE;
        t->item++;
        return FG_PIUMA_ROW_END;
    case FG_PIUMA_EDGE:
        t->item++, t->edge++;
        return t->item < t->last && t->edge < l->offsets[t->row + 1] ? FG_PIUMA_EDGE : FG_PIUMA_ROW_END;
    case FG_PIUMA_ROW_END:
        t->row++;
        if (t->item < t->last) return FG_PIUMA_ROW_START;
        break;
    default: return FG_PIUMA_PARTS;
    }
    return leads ? FG_PIUMA_CORE_END : FG_PIUMA_PARTS;
}

static int64_t address_of(const simulation *s, const thread *t)
{
    const int64_t at = t->step->at;
    const int64_t item = at == FG_PIUMA_AT_NEIGHBOUR ? s->launch.neighbours[t->edge]
                         : at == FG_PIUMA_AT_EDGE    ? t->edge
                         : at == FG_PIUMA_AT_ROW     ? t->row
                         : at == FG_PIUMA_AT_PROBE   ? probe_of(t)
                                                     : 0;
    return t->step->base + item * t->step->stride + t->moved;
}

static void issue(simulation *s, thread *t)
{
    pipeline *p = &s->pipelines[t->pipeline];
    const int64_t start = p->free_at > s->now ? p->free_at : s->now;
    const int64_t count = t->left > LONG_RUN ? BURST : 1;
    p->free_at = start + count;
    t->left -= count;
    s->counted.spent[FG_PIUMA_PIPELINE] += start - s->now;
    s->counted.instructions += count;
    schedule(s, &t->event, t->left ? THREAD_READY : THREAD_ACTS, start + count * s->m.instruction_cycles);
}

/* Starts `t->step`, or the first step of a later part if it lies beyond its own. */
static void begin_step(simulation *s, thread *t)
{
    const fg_piuma_launch *l = &s->launch;
    while (t->step == l->steps + l->parts[t->part + 1]) {
        if ((t->part = next_part(s, t)) == FG_PIUMA_PARTS) return;
        t->step = l->steps + l->parts[t->part];
    }
    t->left = t->step->instructions;
    issue(s, t);
}

static void resume(simulation *s, thread *t)
{
    s->counted.spent[t->step->account] += s->now - t->since;
    s->counted.waits[t->step->account]++;
    if ((t->moved += t->step->chunk) >= t->step->bytes) t->moved = 0, t->step++;
    begin_step(s, t);
}

/* The DMA engine. It does not wait for data: what follows a read is applied as the data arrives. */

/* An access holds whole lines of the engine's buffer. */
static int64_t window_bytes(const simulation *s, int64_t bytes)
{
    return (bytes + s->m.line_bytes - 1) / s->m.line_bytes * s->m.line_bytes;
}

static void enqueue(simulation *s, thread *t)
{
    core *c = &s->cores[t->core];
    const int64_t place = c->head + c->count++;
    c->queue[place - (place < s->m.dma_queue ? 0 : s->m.dma_queue)] =
        (descriptor){t, t->step, address_of(s, t), t->step->bytes};
    t->pending++;
    if (c->state == IDLE) {
        c->state = BUSY;
        schedule(s, &c->event, ENGINE_FREE, s->now);
    }
    resume(s, t);
}

static void settle(simulation *s, thread *t)
{
    if (--t->pending || !t->fenced) return;
    t->fenced = 0;
    resume(s, t);
}

/* The engine keeps the fraction of a cycle by which it was free before its event. */
static int64_t occupy_engine(simulation *s, core *c, double cycles)
{
    s->counted.engine_busy += cycles;
    return cycle_of(occupy(&c->engine_free_at, cycle_of(c->engine_free_at) < s->now ? s->now : 0, cycles));
}

static void run_engine(simulation *s, core *c)
{
    descriptor *d = &c->queue[c->head];
    if (!d->left) {
        thread *owner = d->owner, *waiting = unblock(&c->blocked);
        c->head = c->head + 1 < s->m.dma_queue ? c->head + 1 : 0;
        c->count--;
        if (waiting) enqueue(s, waiting);
        settle(s, owner);
        if (!c->count) {
            c->state = IDLE;
            return;
        }
        d = &c->queue[c->head];
    }
    const int local = d->step->action == FG_PIUMA_DMA_LOCAL;
    int64_t time = s->now;
    while (d->left) {
        if (!local && c->in_flight >= s->m.dma_window * s->m.line_bytes) {
            c->state = STARVED;
            return;
        }
        const int64_t size = d->step->interleave;
        const int64_t bytes = local ? d->left : smaller(d->left, size - d->address % size);
        /* The engine is pipelined: it sets up a request while data moves. */
        const double setup = d->left == d->step->bytes ? s->m.dma_setup : 0, moving = bytes / s->m.dma_rate;
        time = occupy_engine(s, c, setup > moving ? setup : moving);
        if (!local) {
            c->in_flight += window_bytes(s, bytes), d->owner->pending++;
            submit(s, d->owner, d->step, d->address, bytes, time);
        }
        d->address += bytes, d->left -= bytes;
    }
    c->state = BUSY;
    schedule(s, &c->event, ENGINE_FREE, time);
}

/* Events. */

static int64_t chunk_bytes(const thread *t) { return smaller(t->step->chunk, t->step->bytes - t->moved); }

static void access_memory(simulation *s, thread *t) { submit(s, t, t->step, address_of(s, t), chunk_bytes(t), s->now); }

static void act(simulation *s, thread *t)
{
    const int64_t action = t->step->action;
    pipeline *p = &s->pipelines[t->pipeline];
    core *c = &s->cores[t->core];
    t->since = s->now;
    if (action != FG_PIUMA_DMA_LOCAL)
        *(writes(t->step) ? &s->counted.requested_written : &s->counted.requested_read) += chunk_bytes(t);
    if (action >= FG_PIUMA_DMA_LOCAL)
        c->count < s->m.dma_queue ? enqueue(s, t) : block(&c->blocked, t);
    else if (action == FG_PIUMA_FILL && p->fills++ >= s->m.line_fills)
        block(&p->blocked, t);
    else if (action == FG_PIUMA_FENCE && t->pending)
        t->fenced = 1;
    else if (action == FG_PIUMA_FENCE || action == FG_PIUMA_COMPUTE)
        resume(s, t);
    else
        access_memory(s, t);
}

static void complete(simulation *s, request *r)
{
    thread *t = r->owner;
    const int64_t action = r->step->action;
    r->event.next = s->spare;
    s->spare = &r->event;
    if (action >= FG_PIUMA_DMA_LOCAL) {
        core *c = &s->cores[t->core];
        c->in_flight -= window_bytes(s, r->bytes);
        if (c->state == STARVED) run_engine(s, c);
        settle(s, t);
        return;
    }
    if (action == FG_PIUMA_FILL) {
        pipeline *p = &s->pipelines[t->pipeline];
        thread *waiting = unblock(&p->blocked);
        p->fills--;
        if (waiting) access_memory(s, waiting);
    }
    resume(s, t);
}

static void handle(simulation *s, event *e)
{
    switch (e->stage) {
    case THREAD_READY: issue(s, (thread *)e); break;
    case THREAD_ACTS: act(s, (thread *)e); break;
    case ENGINE_FREE: run_engine(s, (core *)e); break;
    case AT_LINK: cross(s, (request *)e); break;
    case AT_SLICE: serve(s, (request *)e); break;
    case RETURNED: complete(s, (request *)e); break;
    }
}

int fg_piuma_advance(void *opaque, int64_t events, fg_piuma_counters *counters)
{
    simulation *s = opaque;
    while (s->scheduled) {
        if (events < 0) return 0;
        uint64_t slot, ahead;
        for (;; s->now += 64 - slot % 64) {
            slot = (uint64_t)s->now % HORIZON;
            if ((ahead = s->occupied[slot / 64] >> slot % 64)) break;
        }
        s->now += __builtin_ctzll(ahead);
        slot = (uint64_t)s->now % HORIZON;
        for (event *e; (e = s->calendar[slot]); events--) {
            s->calendar[slot] = e->next;
            s->scheduled--;
            e->time > s->now ? schedule(s, e, e->stage, e->time) : handle(s, e);
        }
        s->occupied[slot / 64] &= ~(1ull << slot % 64);
    }
    *counters = s->counted;
    counters->cycles = s->now;
    counters->spent[FG_PIUMA_EXECUTING] = s->counted.instructions * s->m.instruction_cycles;
    for (const core *c = s->cores; c < s->cores + s->m.cores; c++) {
        counters->slice_busy += c->slice_busy;
        if (c->slice_busy > counters->busiest_slice) counters->busiest_slice = c->slice_busy;
    }
    return 1;
}

static void start_thread(simulation *s, int64_t index)
{
    const fg_piuma_launch *l = &s->launch;
    const int64_t per_core = s->m.pipelines * s->m.threads;
    thread *t = &s->threads[index];
    *t = (thread){.core = index / per_core, .pipeline = index / s->m.threads, .part = FG_PIUMA_CORE_START,
                  .item = l->first[index], .last = l->last[index], .high = l->num_rows};
    /* The probes that the pipeline's previous thread makes too are in its cache. */
    if (index % s->m.threads && l->first[index - 1] < l->last[index - 1])
        while (t->high - t->low > 1 && l->starts[t->low] <= l->first[index - 1]) narrow_search(s, t);
    t->step = l->steps + l->parts[FG_PIUMA_CORE_START + (index % per_core > 0)];
    begin_step(s, t);
}

void *fg_piuma_create(const fg_piuma_machine *m, const fg_piuma_launch *launch)
{
    simulation *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    const int64_t threads = m->cores * m->pipelines * m->threads, requests = threads + m->cores * m->dma_window;
    s->m = *m, s->launch = *launch;
    s->threads = calloc(threads, sizeof(thread));
    s->pipelines = calloc(m->cores * m->pipelines, sizeof(pipeline));
    s->cores = calloc(m->cores, sizeof(core));
    s->descriptors = calloc(m->cores * m->dma_queue, sizeof(descriptor));
    s->requests = calloc(requests, sizeof(request));
    if (!s->threads || !s->pipelines || !s->cores || !s->descriptors || !s->requests) {
        fg_piuma_destroy(s);
        return NULL;
    }
    for (int64_t i = 0; i < requests; i++) s->requests[i].event.next = s->spare, s->spare = &s->requests[i].event;
    for (int64_t i = 0; i < m->cores; i++) {
        const int32_t place = i % m->die_cores;
        s->cores[i] = (core){.queue = s->descriptors + i * m->dma_queue, .die = i / m->die_cores,
                             .x = place % m->mesh_columns, .y = place / m->mesh_columns};
    }
    for (int64_t i = 0; i < threads; i++) start_thread(s, i);
    return s;
}

void fg_piuma_destroy(void *opaque)
{
    simulation *s = opaque;
    free(s->threads), free(s->pipelines), free(s->cores), free(s->descriptors), free(s->requests);
    free(s);
}
