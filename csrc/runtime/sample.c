// Breadth-first neighbour sampling. Each node is expanded once, in the hop after it was first reached. Nodes are
// renumbered through a hash table, so a batch touches no array of the graph's size.
#include "sample.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(fg_sample_list *list, int64_t extra) {
  if (extra <= list->capacity - list->size) return true;
  const int64_t capacity = list->size + (extra > list->size ? extra : list->size);
  if ((uint64_t)capacity > SIZE_MAX / sizeof(int64_t)) return false;
  int64_t *items = realloc(list->items, (size_t)capacity * sizeof(int64_t));
  if (!items) return false;
  list->items = items;
  list->capacity = capacity;
  return true;
}

// The room must be reserved.
static void push(fg_sample_list *list, int64_t item) { list->items[list->size++] = item; }

// An open-addressing map between non-negative integers, at most half full. Every byte of a free cell is 0xff.
typedef struct {
  int64_t key, value;
} cell;

typedef struct {
  cell *cells;
  int bits;
} table;

static cell *find(const table *map, int64_t key) {
  const uint64_t mask = (UINT64_C(1) << map->bits) - 1;
  uint64_t at = (uint64_t)key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - map->bits);
  while (map->cells[at].key >= 0 && map->cells[at].key != key) at = (at + 1) & mask;
  return &map->cells[at];
}

static void clear(table *map) { memset(map->cells, 0xff, sizeof(cell) << map->bits); }

static bool make_room(table *map, int64_t entries) {
  if (map->cells && entries <= INT64_C(1) << (map->bits - 1)) return true;
  table larger = {NULL, 2};
  while (entries > INT64_C(1) << (larger.bits - 1)) larger.bits++;
  if (larger.bits > 8 * (int)sizeof(size_t) - 5 || !(larger.cells = malloc(sizeof(cell) << larger.bits))) return false;
  clear(&larger);
  for (int64_t i = 0; map->cells && i < INT64_C(1) << map->bits; i++)
    if (map->cells[i].key >= 0) *find(&larger, map->cells[i].key) = map->cells[i];
  free(map->cells);
  *map = larger;
  return true;
}

typedef struct {
  const fg_sample_request *request;
  fg_sample *sample;
  table numbers;  // A node of a tree -> its place in sample->nodes.
  table taken;    // The slots drawn for the row at hand.
  uint64_t random;
} sampler;

// SplitMix64, reduced to the 53 bits of a double in [0, 1).
static double uniform(sampler *self) {
  uint64_t bits = self->random += UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static int64_t uniform_slot(sampler *self, int64_t begin, int64_t end) {
  return begin + (int64_t)(uniform(self) * (double)(end - begin));
}

// The first slot whose running sum passes a uniform point. That is never a slot of zero weight.
static int64_t weighted_slot(sampler *self, int64_t begin, int64_t end) {
  const double *cumulative = self->request->cumulative;
  const double point = uniform(self) * cumulative[end - 1];
  for (int64_t last = end - 1; begin < last;) {
    const int64_t middle = begin + (last - begin) / 2;
    if (cumulative[middle] > point) last = middle;
    else begin = middle + 1;
  }
  return begin;
}

static bool take_if_new(sampler *self, int64_t slot) {
  cell *entry = find(&self->taken, slot);
  if (entry->key >= 0) return false;
  entry->key = slot;
  push(&self->sample->slots, slot);
  return true;
}

typedef struct {
  double time;
  int64_t slot;
} runner;

static int by_time(const void *a, const void *b) {
  const runner *first = a, *second = b;
  if (first->time != second->time) return first->time < second->time ? -1 : 1;
  return (first->slot > second->slot) - (first->slot < second->slot);
}

// Gives each slot not yet taken an exponential time at the rate of its weight, and takes the earliest.
static bool race(sampler *self, int64_t begin, int64_t end, int64_t count) {
  const double *weights = self->request->weights;
  runner *runners = malloc((size_t)(end - begin) * sizeof(runner));
  if (!runners) return false;
  int64_t size = 0;
  for (int64_t slot = begin; slot < end; slot++)
    if (weights[slot] > 0 && find(&self->taken, slot)->key < 0)
      runners[size++] = (runner){log(-log1p(-uniform(self))) - log(weights[slot]), slot};
  qsort(runners, (size_t)size, sizeof(runner), by_time);
  for (int64_t i = 0; i < size && i < count; i++) push(&self->sample->slots, runners[i].slot);
  free(runners);
  return true;
}

// Takes `count` different slots, fewer than the row has.
static bool draw_distinct(sampler *self, int64_t begin, int64_t end, int64_t count) {
  if (!make_room(&self->taken, count)) return false;
  clear(&self->taken);
  if (!self->request->weights) {
    // Floyd's algorithm: one draw per slot taken, whatever the degree.
    for (int64_t last = end - count; last < end; last++)
      if (!take_if_new(self, uniform_slot(self, begin, last + 1))) take_if_new(self, last);
    return true;
  }
  // Drawing again on a repeat stalls once most of the weight is taken. The race has the same distribution.
  for (int64_t tries = 4 * count + 8; count > 0 && tries > 0; tries--)
    count -= take_if_new(self, weighted_slot(self, begin, end));
  return count == 0 || race(self, begin, end, count);
}

// Appends to sample->slots the edges chosen among those that end at `node`.
static bool draw(sampler *self, int64_t node, int64_t fanout) {
  const fg_sample_request *request = self->request;
  fg_sample_list *slots = &self->sample->slots;
  const int64_t begin = request->offsets[node], end = request->offsets[node + 1];
  const bool weighted = request->weights && fanout >= 0;
  if (begin == end || fanout == 0 || (weighted && request->cumulative[end - 1] == 0)) return true;
  const bool all = fanout < 0 || (!request->replace && fanout >= end - begin);
  if (!reserve(slots, all ? end - begin : fanout)) return false;
  if (all) {
    for (int64_t slot = begin; slot < end; slot++)
      if (!weighted || request->weights[slot] > 0) push(slots, slot);
  } else if (request->replace) {
    for (int64_t i = 0; i < fanout; i++) push(slots, (weighted ? weighted_slot : uniform_slot)(self, begin, end));
  } else {
    return draw_distinct(self, begin, end, fanout);
  }
  return true;
}

static int64_t key_of(const sampler *self, int64_t node, int64_t tree) { return tree * self->request->num_nodes + node; }

// Gives a node the next number. A repeated seed gets a row of its own, but its first row stands for it as a source.
static bool add_node(sampler *self, int64_t node, int64_t tree) {
  fg_sample *sample = self->sample;
  if (!make_room(&self->numbers, sample->nodes.size + 1) || !reserve(&sample->nodes, 1) || !reserve(&sample->trees, 1))
    return false;
  cell *entry = find(&self->numbers, key_of(self, node, tree));
  if (entry->key < 0) *entry = (cell){key_of(self, node, tree), sample->nodes.size};
  push(&sample->nodes, node);
  push(&sample->trees, tree);
  return true;
}

// Draws the edges of row `target`. An edge from outside the sample adds its source if `grow`, and is dropped if not.
static bool expand(sampler *self, int64_t target, int64_t fanout, bool grow) {
  fg_sample *sample = self->sample;
  const int64_t first = sample->slots.size, tree = sample->trees.items[target];
  if (!draw(self, sample->nodes.items[target], fanout)) return false;
  const int64_t last = sample->slots.size;
  if (!reserve(&sample->sources, last - first) || !reserve(&sample->targets, last - first)) return false;
  sample->slots.size = first;
  for (int64_t i = first; i < last; i++) {
    const int64_t slot = sample->slots.items[i], node = self->request->neighbours[slot];
    int64_t source = find(&self->numbers, key_of(self, node, tree))->value;
    if (source < 0) {
      if (!grow) continue;
      source = sample->nodes.size;
      if (!add_node(self, node, tree)) return false;
    }
    push(&sample->sources, source);
    push(&sample->targets, target);
    push(&sample->slots, slot);
  }
  return true;
}

static bool explore(sampler *self) {
  const fg_sample_request *request = self->request;
  fg_sample *sample = self->sample;
  for (int64_t i = 0; i < request->num_seeds; i++)
    if (!add_node(self, request->seeds[i], request->disjoint ? i : 0)) return false;
  request->nodes_per_hop[0] = request->num_seeds;
  for (int64_t hop = 0, target = 0; hop < request->num_hops; hop++) {
    const int64_t nodes_before = sample->nodes.size, edges_before = sample->slots.size;
    for (; target < nodes_before; target++)
      if (!expand(self, target, request->fanouts[hop], true)) return false;
    request->nodes_per_hop[hop + 1] = sample->nodes.size - nodes_before;
    request->edges_per_hop[hop] = sample->slots.size - edges_before;
  }
  if (request->induced) {
    sample->sources.size = sample->targets.size = sample->slots.size = 0;
    for (int64_t target = 0; target < sample->nodes.size; target++)
      if (!expand(self, target, -1, false)) return false;
  }
  return true;
}

int fg_sample_neighbours(const fg_sample_request *request, fg_sample *sample) {
  sampler self = {.request = request, .sample = sample, .random = request->random_seed};
  const bool done = explore(&self);
  free(self.numbers.cells);
  free(self.taken.cells);
  return !done;
}

void fg_sample_free(fg_sample *sample) {
  free(sample->nodes.items);
  free(sample->trees.items);
  free(sample->sources.items);
  free(sample->targets.items);
  free(sample->slots.items);
  memset(sample, 0, sizeof *sample);
}

void fg_sample_prepare_weights(int64_t num_nodes, const int64_t *offsets, const double *weights, double *cumulative) {
  for (int64_t node = 0; node < num_nodes; node++) {
    double largest = 0, sum = 0;
    for (int64_t slot = offsets[node]; slot < offsets[node + 1]; slot++)
      if (weights[slot] > largest) largest = weights[slot];
    for (int64_t slot = offsets[node]; slot < offsets[node + 1]; slot++)
      cumulative[slot] = sum += largest > 0 ? weights[slot] / largest : 0;
  }
}
