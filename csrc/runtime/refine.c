// Simulated annealing on the exact communication of a partition.
//
// A node's net is the node and the targets of its edges. Its owner sends one entry to each other part in the net, so
// with a count of each net's nodes per part, a move's effect on every part's volume (sent plus received) takes one
// look-up per edge. The energy is the traffic, weighted by link cost, plus the 32nd power of each part's volume, which
// stands in for the maximum, plus walls around the bounds on load and memory. The walls start soft, so that parts can
// trade nodes, and end hard.
#include "refine.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_SWEEPS = 1000, REPAIR_SWEEPS = 96, WAKE_EVERY = 32, JUMP_EVERY = 16, POWER = 32, DRAWS = 1024 };
enum { PREFETCHED = 16, HUB = 32 };  // degrees

typedef struct { int32_t part, count; } Slot;
typedef struct { Slot *net; int32_t part, reach; } Node;  // `net` has `reach` slots, ordered by part
typedef struct { int64_t volume, load, memory; double peak, slope, wall; } Part;
typedef struct { int64_t key; int32_t part; } Ranked;

typedef struct {
  fg_partition_problem p;
  int32_t *original;  // nodes are renumbered part by part, which keeps neighbours close in memory
  int64_t *offsets, *weights, *bytes;
  int32_t *sources;  // without loops and repeats
  Node *nodes;
  Slot *slots;
  Part *parts;
  Ranked *emptiest;  // each group's parts, those with most room first
  uint8_t *awake;    // nodes that may be on a boundary
  int32_t *visits;
  uint64_t random;
  int64_t work;
  double per_load, per_byte, per_volume;  // inverses of the mean node's load and bytes, and of the largest volume
  double stiffness, peak_price;
} State;

static inline uint64_t draw(State *s) {  // SplitMix64
  uint64_t x = s->random += 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

static inline int64_t below(uint64_t bits, int64_t bound) { return (int64_t)((uint32_t)bits * (uint64_t)bound >> 32); }

// The last slot whose part is at most `part`, or else the first.
static inline Slot *find(const Node *node, int32_t part) {
  Slot *slot = node->net;
  for (int32_t size = node->reach; size > 1; size -= size / 2) slot += slot[size / 2].part <= part ? size / 2 : 0;
  return slot;
}

static inline int32_t count_in(const Node *node, int32_t part) {
  const Slot *slot = find(node, part);
  return slot->count * (slot->part == part);
}

// Returns whether the part is new to the net.
static inline bool join(Node *node, int32_t part) {
  Slot *slot = find(node, part);
  if (node->reach && slot->part == part) return slot->count++, false;
  slot += node->reach && slot->part < part;
  for (Slot *last = node->net + node->reach++; last > slot; last--) *last = last[-1];
  *slot = (Slot){part, 1};
  return true;
}

// Returns whether the part has left the net.
static inline bool leave(Node *node, int32_t part) {
  Slot *slot = find(node, part);
  if (--slot->count) return false;
  for (const Slot *last = node->net + --node->reach; slot < last; slot++) *slot = slot[1];
  return true;
}

static inline double link_cost(const fg_partition_problem *p, int32_t a, int32_t b) {
  int64_t level = 0;
  while (level < p->num_levels - 1 && a / (int32_t)p->spans[level] == b / (int32_t)p->spans[level]) level++;
  return p->costs[level];
}

static inline double peak(const State *s, int64_t volume) {
  double x = (double)volume * s->per_volume;
  x *= x, x *= x, x *= x, x *= x;
  return x * x;
}

// How far a part would be outside its bounds, in mean nodes, made convex so that an excess spreads out.
static inline double wall(const State *s, int32_t part, int64_t load, int64_t memory) {
  const int64_t over = load - s->p.most[part], under = s->p.least[part] - load, worse = over > under ? over : under;
  const double x = (double)(worse > 0 ? worse : 0) * s->per_load;
  const double y = (double)(memory > s->p.memory_limit ? memory - s->p.memory_limit : 0) * s->per_byte;
  return x * (x + 1) + y * (y + 1);
}

static inline bool overfull(const State *s, int32_t part) {
  return s->parts[part].load > s->p.most[part] || s->parts[part].memory > s->p.memory_limit;
}

static inline void add_volume(const State *s, Part *part, int64_t entries) {
  part->volume += entries;
  part->peak = peak(s, part->volume);
  part->slope = peak(s, part->volume + 1) - part->peak;
}

// The change in energy if `v` moved to part `b`. Third parts change little, so their peak terms count by slope.
static inline double weigh(const State *s, int32_t v, int32_t b, bool flat) {
  const fg_partition_problem *p = &s->p;
  const Node *node = &s->nodes[v];
  const int32_t a = node->part, stays = count_in(node, a) > 1, was_there = count_in(node, b) > 0;
  int64_t halo_a = stays, halo_b = -was_there, sent_a = 1 - node->reach, sent_b = node->reach - 1 + stays - was_there;
  double peaks = 0, traffic = (stays - was_there) * link_cost(p, a, b);
  if (!flat)
    for (const Slot *slot = node->net; slot < node->net + node->reach; slot++)
      if (slot->part != a && slot->part != b) traffic += link_cost(p, b, slot->part) - link_cost(p, a, slot->part);
  for (int64_t e = s->offsets[v]; e < s->offsets[v + 1]; e++) {
    const Node *source = &s->nodes[s->sources[e]];
    const int32_t owner = source->part, lost = count_in(source, a) == 1, gained = !count_in(source, b);
    halo_a -= lost, halo_b += gained;
    sent_a += gained * (owner == a), sent_b -= lost * (owner == b);
    peaks += s->parts[owner].slope * ((gained - lost) * (owner != a) * (owner != b));
    if (!flat && gained | lost) traffic += gained * link_cost(p, owner, b) - lost * link_cost(p, owner, a);
  }
  if (flat) traffic = (double)(halo_a + halo_b);
  const Part *from = &s->parts[a], *to = &s->parts[b];
  peaks += (peak(s, from->volume + halo_a + sent_a) - from->peak) + (peak(s, to->volume + halo_b + sent_b) - to->peak);
  double walls = wall(s, a, from->load - s->weights[v], from->memory - s->bytes[v] + p->per_halo * halo_a) - from->wall;
  walls += wall(s, b, to->load + s->weights[v], to->memory + s->bytes[v] + p->per_halo * halo_b) - to->wall;
  return traffic + s->peak_price * peaks + s->stiffness * walls;
}

static void move(State *s, int32_t v, int32_t b) {
  Node *node = &s->nodes[v];
  const int32_t a = node->part, sent_before = node->reach - 1;
  int64_t halo_a = !leave(node, a), halo_b = -!join(node, b), sent_a = -sent_before, sent_b = node->reach - 1;
  node->part = b;
  for (int64_t e = s->offsets[v]; e < s->offsets[v + 1]; e++) {
    Node *source = &s->nodes[s->sources[e]];
    const int32_t lost = leave(source, a), gained = join(source, b);
    halo_a -= lost, halo_b += gained;
    if (source->part == a) sent_a += gained;
    else if (source->part == b) sent_b -= lost;
    else if (gained != lost) add_volume(s, &s->parts[source->part], gained - lost);
    s->awake[s->sources[e]] = 1;
  }
  Part *from = &s->parts[a], *to = &s->parts[b];
  add_volume(s, from, halo_a + sent_a), add_volume(s, to, halo_b + sent_b);
  from->load -= s->weights[v], from->memory += s->p.per_halo * halo_a - s->bytes[v];
  to->load += s->weights[v], to->memory += s->p.per_halo * halo_b + s->bytes[v];
  from->wall = wall(s, a, from->load, from->memory), to->wall = wall(s, b, to->load, to->memory);
}

// Move `v` to part `b` if that is allowed, and raises the energy by at most `slack`.
static void attempt(State *s, int32_t v, int32_t b, double slack) {
  const int32_t a = s->nodes[v].part, group = (int32_t)s->p.group;
  if (a == b || (group < s->p.num_parts && a / group != b / group)) return;
  const int64_t first = s->offsets[v], end = s->offsets[v + 1];
  if (end - first > PREFETCHED)  // or the searches, whose branches are hard to predict, would miss the cache in turn
    for (int64_t e = first; e < end; e++) __builtin_prefetch(s->nodes[s->sources[e]].net);
  const bool accepted = (s->p.num_levels == 1 ? weigh(s, v, b, true) : weigh(s, v, b, false)) <= slack;
  if (accepted) move(s, v, b);
  s->work += (end - first + 4) * (1 + accepted);
}

// Another part that `v` has an edge from or to, or its own if there is none.
static inline int32_t nearby_part(const State *s, int32_t v, uint64_t bits) {
  const Node *node = &s->nodes[v];
  if (node->reach == 1 || (node->reach > 2 && bits >> 32 & 1)) {
    const int32_t *sources = s->sources + s->offsets[v];
    const int64_t degree = s->offsets[v + 1] - s->offsets[v];
    for (int64_t i = 0, at = below(bits, degree); i < degree; i++, at = at + 1 < degree ? at + 1 : 0)
      if (s->nodes[sources[at]].part != node->part) return s->nodes[sources[at]].part;
    if (node->reach == 1) return node->part;
  }
  const Slot *slot = node->net + below(bits, node->reach - 1);
  return slot[slot->part >= node->part].part;
}

// Any part of the same group, most likely one with much room.
static inline int32_t roomy_part(State *s, int32_t part) {
  const int32_t group = (int32_t)s->p.group;
  const double x = (double)(draw(s) >> 40) * 0x1p-24;
  return s->emptiest[part / group * group + (int32_t)(x * x * x * group)].part;
}

static int by_key(const void *left, const void *right) {
  const Ranked *a = left, *b = right;
  return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->part - b->part;
}

// Rank the parts by room, and scale the peak terms to the present volumes. Returns whether a part is out of bounds.
static bool survey(State *s, int64_t sweep) {
  const int32_t count = (int32_t)s->p.num_parts;
  int64_t largest = POWER, total = 0;  // a smaller scale would make each single entry a cliff
  bool by_memory = false;
  for (const Part *part = s->parts; part < s->parts + count; part++) {
    largest = part->volume > largest ? part->volume : largest;
    total += part->volume;
    by_memory |= part->memory > s->p.memory_limit && sweep % 2;
  }
  s->per_volume = 1 / (double)largest;
  double peaks = 0, walls = 0;
  for (int32_t i = 0; i < count; i++) {
    Part *part = &s->parts[i];
    add_volume(s, part, 0);
    peaks += part->peak, walls += part->wall = wall(s, i, part->load, part->memory);
    s->emptiest[i] = (Ranked){by_memory ? part->memory : part->load, i};
  }
  // If all volumes grew by the same share, the peak terms would grow as much as the traffic.
  s->peak_price = (double)total / 2 / (POWER * fmax(peaks, 1));
  for (int64_t i = 0; i < count; i += s->p.group) qsort(s->emptiest + i, (size_t)s->p.group, sizeof(Ranked), by_key);
  s->work += 16 * (int64_t)count;
  return walls > 0;
}

static void anneal(State *s, double hottest, int64_t work) {
  const int32_t n = (int32_t)s->p.num_nodes;
  const double softest = fmin(25 * (double)s->p.num_parts / n, 0.25);  // gives way by a few percent of a part
  double slack[DRAWS];  // quantiles of the exponential distribution, for Metropolis' rule
  for (int i = 0; i < DRAWS; i++) slack[i] = -log((i + 0.5) / DRAWS);
  for (int64_t sweep = 0; sweep < MOST_SWEEPS && s->work < work; sweep++) {
    const double done = fmax((double)s->work / (double)work, (double)sweep / MOST_SWEEPS);
    const double temperature = hottest * fmax(0.95 - done, 0);
    s->stiffness = pow(softest, 1 - done * done);
    survey(s, sweep);
    if (sweep % WAKE_EVERY == 0) memset(s->awake, 1, (size_t)n);
    int32_t count = 0;
    for (int32_t v = 0; v < n; v++) s->visits[count] = v, count += s->awake[v];
    s->work += n / 16 + 2 * (int64_t)count;
    for (int32_t i = 0; i < count; i++) {
      const int32_t v = s->visits[i], own = s->nodes[v].part;
      const int64_t degree = s->offsets[v + 1] - s->offsets[v];
      if (degree > HUB && below(draw(s), degree) >= HUB) continue;  // dear to weigh, and seldom moved
      const uint64_t bits = draw(s);
      const int32_t near = nearby_part(s, v, bits);
      const bool jump = near == own || (bits >> 33) % JUMP_EVERY == 0;
      if (near == own && degree && !overfull(s, own)) s->awake[v] = 0;
      else attempt(s, v, jump ? roomy_part(s, own) : near, temperature * slack[(bits >> 48) % DRAWS]);
    }
  }
}

// Raise the walls until nothing is outside them, so that the cheapest moves that help are made first.
static void repair(State *s) {
  s->stiffness = 1;
  for (int64_t sweep = 0; sweep < REPAIR_SWEEPS && survey(s, sweep); sweep++, s->stiffness *= 1.3)
    for (int32_t v = 0; v < s->p.num_nodes; v++) {
      const int32_t own = s->nodes[v].part;
      const uint64_t bits = draw(s);
      const int32_t other = bits >> 63 ? nearby_part(s, v, bits) : roomy_part(s, own);
      if (overfull(s, own) || s->parts[other].load < s->p.least[other]) attempt(s, v, other, 0);
    }
}

// Copy the graph in the new numbering. `scratch` is zero, with two places per node and one per part.
static void renumber(State *s, const int32_t *assignment, int32_t *scratch) {
  const fg_partition_problem *p = &s->p;
  const int32_t n = (int32_t)p->num_nodes;
  int32_t *renamed = scratch, *last_reader = renamed + n, *ends = last_reader + n;
  for (int32_t v = 0; v < n; v++) ends[assignment[v]]++;
  for (int64_t i = 1; i < p->num_parts; i++) ends[i] += ends[i - 1];
  for (int32_t v = n - 1; v >= 0; v--) s->original[renamed[v] = --ends[assignment[v]]] = v;

  int64_t edges = 0, load = 0, bytes = 0;
  for (int32_t v = 0; v < n; v++) {
    const int32_t old = s->original[v];
    last_reader[v] = v + 1;
    for (int64_t e = p->offsets[old]; e < p->offsets[old + 1]; e++) {
      const int32_t u = renamed[p->sources[e]];
      if (last_reader[u] != v + 1) last_reader[u] = v + 1, s->sources[edges++] = u, s->nodes[u].reach++;
    }
    s->offsets[v + 1] = edges;
    s->nodes[v].part = assignment[old];
    load += s->weights[v] = p->weights[old];
    bytes += s->bytes[v] = p->per_node + p->per_edge * (p->offsets[old + 1] - p->offsets[old]);
  }
  s->per_load = load ? n / (double)load : 1, s->per_byte = n / (double)(bytes + p->per_halo * n + 1);
}

// Count the nets, and from them the parts. On entry a node's `reach` is the number of edges that leave it.
static void count_nets(State *s) {
  Slot *next = s->slots;
  for (Node *node = s->nodes; node < s->nodes + s->p.num_nodes; node++) {
    node->net = next;
    next += node->reach < s->p.num_parts ? node->reach + 1 : s->p.num_parts;
    node->reach = 0;
    join(node, node->part);
  }
  for (int32_t v = 0; v < s->p.num_nodes; v++) {
    Part *part = &s->parts[s->nodes[v].part];
    part->load += s->weights[v], part->memory += s->bytes[v];
    for (int64_t e = s->offsets[v]; e < s->offsets[v + 1]; e++) {
      Node *source = &s->nodes[s->sources[e]];
      if (!join(source, s->nodes[v].part)) continue;
      s->parts[source->part].volume++, part->volume++, part->memory += s->p.per_halo;
    }
  }
}

int fg_refine_partition(const fg_partition_problem *problem, double temperature, int64_t work, uint64_t seed,
                        int32_t *assignment) {
  const size_t n = (size_t)problem->num_nodes, edges = (size_t)problem->offsets[n], k = (size_t)problem->num_parts;
  if (!n) return 0;
  State s = {.p = *problem, .random = seed};
  int32_t *scratch;
  void *owned[] = {
      scratch = calloc(2 * n + k, sizeof *scratch), s.original = calloc(n, sizeof *s.original),
      s.offsets = calloc(n + 1, sizeof *s.offsets), s.sources = calloc(edges + 1, sizeof *s.sources),
      s.weights = calloc(n, sizeof *s.weights),     s.bytes = calloc(n, sizeof *s.bytes),
      s.nodes = calloc(n, sizeof *s.nodes),         s.slots = calloc(edges + n, sizeof *s.slots),
      s.parts = calloc(k, sizeof *s.parts),         s.emptiest = calloc(k, sizeof *s.emptiest),
      s.awake = calloc(n, sizeof *s.awake),         s.visits = calloc(n, sizeof *s.visits),
  };
  const size_t count = sizeof owned / sizeof *owned;
  bool failed = false;
  for (size_t i = 0; i < count; i++) failed |= !owned[i];
  if (!failed) {
    renumber(&s, assignment, scratch);
    count_nets(&s);
    anneal(&s, temperature, work);
    repair(&s);
    for (size_t v = 0; v < n; v++) assignment[s.original[v]] = s.nodes[v].part;
  }
  for (size_t i = 0; i < count; i++) free(owned[i]);
  return failed;
}
