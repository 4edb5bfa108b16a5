// Each example gets a balanced k-d tree, whose leaves hold their points by coordinate so that a leaf's distances are
// computed in vectors. A small example is one leaf, which is brute force. Queries are visited in the order of such a
// tree too, so that neighbouring ones find the same leaves in the cache.
//
// Where few points are in reach, they are gathered without a branch and then sorted. Otherwise the best so far are
// kept, and the worst of them bounds the rest of the search.
//
// A node's bound is rounded in the same steps as a distance, so it never exceeds the distance to a point inside. The
// result is therefore exactly that of comparing all pairs in double precision.
#include "nearest.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 8, LEAF = 32, CHUNK = 256, SAMPLES = 32, SHORT_LIST = 64, UNSPLIT = 3 * LEAF, TASK = 1 << 14 };

typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
typedef int32_t quad __attribute__((vector_size(16), aligned(4), may_alias));

// A coordinate or a squared distance, with its point. Ids break ties, so no two items are equal.
typedef struct {
  double key;
  int32_t id;
} item;

static inline bool before(item a, item b) { return (a.key < b.key) | ((a.key == b.key) & (a.id < b.id)); }

static int by_key(const void *a, const void *b) {
  return before(*(const item *)b, *(const item *)a) - before(*(const item *)a, *(const item *)b);
}

static inline void swap(item *a, item *b) {
  const item held = *a;
  *a = *b, *b = held;
}

// Puts the `rank` least items first.
static void select_least(item *items, int64_t count, int64_t rank) {
  for (int rounds = 0; count > 1 && rank > 0 && rank < count; rounds++) {
    if (rounds == 96) {  // Only an order that defeats the choice of pivots gets here.
      qsort(items, (size_t)count, sizeof(item), by_key);
      return;
    }
    item *low = &items[count / 4], *pivot = &items[count - 1], *high = &items[count / 2];
    if (before(*high, *low)) swap(low, high);
    if (before(*pivot, *low)) swap(pivot, low);
    else if (before(*high, *pivot)) swap(pivot, high);
    const item middle = *pivot;
    int64_t less = 0;
    for (int64_t i = 0; i < count - 1; i++) {  // Without a branch, which would be mispredicted half the time.
      const bool is_less = before(items[i], middle);
      swap(&items[i], &items[less]);
      less += is_less;
    }
    swap(pivot, &items[less]);
    if (rank <= less) count = less;
    else items += less + 1, count -= less + 1, rank -= less + 1;
  }
}

// A tree of n leaves has 2n - 1 nodes in depth-first order. Every leaf but the last is full.
static inline int64_t leaves_of(int64_t count) { return (count + LEAF - 1) / LEAF; }
static inline int64_t left_share(int64_t count) { return leaves_of(count) / 2 * LEAF; }

static int64_t widest_axis(const double *rows, int64_t dim, const item *items, int64_t count) {
  int64_t widest = 0;
  double width = -1;
  for (int64_t axis = 0; axis < dim; axis++) {
    double low = INFINITY, high = -INFINITY;
    for (int64_t i = 0; i < count; i += count / SAMPLES) {
      const double value = rows[items[i].id * dim + axis];
      low = value < low ? value : low, high = value > high ? value : high;
    }
    if (high - low > width) widest = axis, width = high - low;
  }
  return widest;
}

static void arrange(const double *rows, int64_t dim, item *items, int64_t count) {
  if (count <= LEAF) return;
  const int64_t axis = widest_axis(rows, dim, items, count), left = left_share(count);
  for (int64_t i = 0; i < count; i++) items[i].key = rows[items[i].id * dim + axis];
  select_least(items, count, left);
  if (count > TASK) {
#pragma omp task
    arrange(rows, dim, items, left);
  } else {
    arrange(rows, dim, items, left);
  }
  arrange(rows, dim, items + left, count - left);
}

// Each example's rows in the order of its tree. Up to `unsplit` rows stay as they are.
static item *arranged(const fg_nearest_request *request, const double *rows, const int64_t *offsets, int64_t unsplit) {
  item *items = malloc(((size_t)offsets[request->num_examples] + 1) * sizeof(item));
  if (!items) return NULL;
#pragma omp parallel for schedule(guided) num_threads(request->threads)
  for (int64_t example = 0; example < request->num_examples; example++) {
    const int64_t first = offsets[example], count = offsets[example + 1] - first;
    for (int64_t i = first; i < first + count; i++) items[i].id = (int32_t)i;
    if (count > unsplit) arrange(rows, request->dim, items + first, count);
  }
  return items;
}

typedef struct {
  int64_t dim;
  const int64_t *first_leaf;  // Of each example. Its first node is at twice that.
  double *coordinates;        // [leaf][axis][LEAF]
  int32_t *ids;               // [leaf][LEAF]
  double *boxes;              // [node][axis][low, high]
  int32_t *least_ids;         // [node]
} forest;

static void fill(const forest *trees, const double *rows, const item *items, int64_t count, int64_t node, int64_t leaf) {
  const int64_t dim = trees->dim;
  double *box = trees->boxes + 2 * dim * node;
  if (count > LEAF) {
    const int64_t left = left_share(count), right = node + 2 * left / LEAF;
    fill(trees, rows, items, left, node + 1, leaf);
    fill(trees, rows, items + left, count - left, right, leaf + left / LEAF);
    const double *a = box + 2 * dim, *b = trees->boxes + 2 * dim * right;
    for (int64_t i = 0; i < 2 * dim; i++) box[i] = (a[i] < b[i]) == (i % 2 == 0) ? a[i] : b[i];
    const int32_t first = trees->least_ids[node + 1], second = trees->least_ids[right];
    trees->least_ids[node] = first < second ? first : second;
    return;
  }
  int32_t *ids = trees->ids + leaf * LEAF, least = INT32_MAX;
  for (int64_t i = 0; i < LEAF; i++) {
    ids[i] = items[i < count ? i : 0].id;
    least = ids[i] < least ? ids[i] : least;
  }
  trees->least_ids[node] = least;
  for (int64_t axis = 0; axis < dim; axis++) {
    double *values = trees->coordinates + (leaf * dim + axis) * LEAF, low = INFINITY, high = -INFINITY;
    for (int64_t i = 0; i < LEAF; i++) {
      const double value = values[i] = rows[ids[i] * dim + axis];
      low = value < low ? value : low, high = value > high ? value : high;
    }
    box[2 * axis] = low, box[2 * axis + 1] = high;
  }
}

// One query's search. `best` is sorted by distance once it is full; when it is long, it is a heap with the worst on top.
typedef struct {
  const forest *trees;
  const double *query;
  int64_t left_out, most, size;
  item *best, limit;
  int32_t *out;
} searcher;

// Sorts up to SHORT_LIST different numbers by counting those below each, which has no branch to mispredict.
static inline void sort_short(const int32_t *values, int64_t count, int32_t *sorted) {
  int32_t ranks[SHORT_LIST];
  for (int64_t i = 0; i < count; i += 8) {
    const quad first = *(const quad *)(values + i), second = *(const quad *)(values + i + 4);
    quad a = {0}, b = {0};
    for (int64_t j = 0; j < count; j++) a -= first > values[j], b -= second > values[j];
    *(quad *)(ranks + i) = a, *(quad *)(ranks + i + 4) = b;
  }
  for (int64_t i = 0; i < count; i++) sorted[ranks[i]] = values[i];
}

// Puts the `wanted` nearest first, in order. The rest is left undefined.
static void sort_nearest(item *items, int64_t count, int64_t wanted) {
  if (count > SHORT_LIST) {
    qsort(items, (size_t)count, sizeof(item), by_key);
    return;
  }
  // The leading bits of a distance, with the item's place after them, give nearly the right order.
  int32_t rough[SHORT_LIST] = {0}, order[SHORT_LIST];
  item given[SHORT_LIST];
  for (int64_t i = 0; i < count; i++) {
    int64_t bits;
    given[i] = items[i];
    memcpy(&bits, &items[i].key, sizeof bits);
    rough[i] = (int32_t)((bits >> 32 & -SHORT_LIST) | i);
  }
  sort_short(rough, count, order);
  for (int64_t i = 0; i < count && (i < wanted || (order[i] ^ order[i - 1]) < SHORT_LIST); i++) {
    const item next = given[order[i] & (SHORT_LIST - 1)];
    int64_t at = i;
    for (; at > 0 && before(next, items[at - 1]); at--) items[at] = items[at - 1];
    items[at] = next;
  }
}

static void sift_down(item *heap, int64_t size, int64_t at, item moved) {
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && before(heap[child], heap[child + 1]);
    if (!before(moved, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = moved;
}

static inline void offer(searcher *self, item candidate) {
  item *best = self->best;
  const int64_t most = self->most;
  if (self->size < most) {
    best[self->size++] = candidate;
    if (self->size < most) return;
    if (most <= SHORT_LIST) sort_nearest(best, most, most);
    else for (int64_t i = most / 2; i-- > 0;) sift_down(best, most, i, best[i]);
  } else if (!before(candidate, self->limit)) {
    return;
  } else if (most <= SHORT_LIST) {
    int64_t at = most - 1;
    for (; at > 0 && before(candidate, best[at - 1]); at--) best[at] = best[at - 1];
    best[at] = candidate;
  } else {
    sift_down(best, most, 0, candidate);
  }
  self->limit = best[most <= SHORT_LIST ? most - 1 : 0];
}

static inline void measure(const searcher *self, int64_t leaf, int64_t count, double *distances) {
  const int64_t dim = self->trees->dim;
  for (int64_t i = 0; i < count; i += LANES) {
    pair a = {0}, b = {0}, c = {0}, d = {0};
    for (int64_t axis = 0; axis < dim; axis++) {
      const pair *values = (const pair *)(self->trees->coordinates + (leaf * dim + axis) * LEAF + i);
      const double at = self->query[axis];
      const pair p = values[0] - at, q = values[1] - at, r = values[2] - at, s = values[3] - at;
      a += p * p, b += q * q, c += r * r, d += s * s;
    }
    pair *out = (pair *)(distances + i);
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
  }
}

static void scan(searcher *self, int64_t leaf, int64_t count) {
  const int32_t *ids = self->trees->ids + leaf * LEAF;
  double distances[LEAF];
  measure(self, leaf, count, distances);
  uint8_t near[LEAF];
  int64_t found = 0;
  for (int64_t i = 0; i < count; i++) {
    near[found] = (uint8_t)i;
    found += distances[i] <= self->limit.key;
  }
  for (int64_t i = 0; i < found; i++) {
    const item candidate = {distances[near[i]], ids[near[i]]};
    if (candidate.id != self->left_out && before(candidate, self->limit)) offer(self, candidate);
  }
}

// No point under the node comes before this.
static inline item bound(const searcher *self, int64_t node) {
  const double *box = self->trees->boxes + 2 * self->trees->dim * node;
  double sum = 0;
  for (int64_t axis = 0; axis < self->trees->dim; axis++) {
    const double at = self->query[axis], raised = at > box[2 * axis] ? at : box[2 * axis];
    const double gap = (raised < box[2 * axis + 1] ? raised : box[2 * axis + 1]) - at;
    sum += gap * gap;
  }
  return (item){sum, self->trees->least_ids[node]};
}

static void visit(searcher *self, int64_t count, int64_t node, int64_t leaf) {
  if (count <= LEAF) {
    scan(self, leaf, count);
    return;
  }
  const int64_t left = left_share(count), right = node + 2 * left / LEAF;
  const item to_left = bound(self, node + 1), to_right = bound(self, right);
  const bool left_first = before(to_left, to_right);
  if (left_first && before(to_left, self->limit)) visit(self, left, node + 1, leaf);
  if (before(to_right, self->limit)) visit(self, count - left, right, leaf + left / LEAF);
  if (!left_first && before(to_left, self->limit)) visit(self, left, node + 1, leaf);
}

// Appends the ids within the radius to `out`, and gives up once there are more than `most`.
static int64_t gather(const searcher *self, int64_t count, int64_t node, int64_t leaf, int32_t *out, int64_t size) {
  const double limit = self->limit.key;
  const int64_t left_out = self->left_out;
  if (count > LEAF) {
    const int64_t left = left_share(count), right = node + 2 * left / LEAF;
    const bool to_right = bound(self, right).key < limit;
    if (bound(self, node + 1).key < limit) size = gather(self, left, node + 1, leaf, out, size);
    return to_right && size <= self->most ? gather(self, count - left, right, leaf + left / LEAF, out, size) : size;
  }
  const int32_t *ids = self->trees->ids + leaf * LEAF;
  double distances[LEAF];
  measure(self, leaf, count, distances);
  for (int64_t i = 0; i < count; i++) {
    out[size] = ids[i];
    size += (distances[i] < limit) & (ids[i] != left_out);
  }
  return size;
}

static int by_id(const void *a, const void *b) {
  return (*(const int32_t *)a > *(const int32_t *)b) - (*(const int32_t *)a < *(const int32_t *)b);
}

static void sort_ids(int32_t *ids, int64_t count) {
  if (count > SHORT_LIST) {
    qsort(ids, (size_t)count, sizeof(int32_t), by_id);
    return;
  }
  int32_t given[SHORT_LIST] = {0};
  memcpy(given, ids, (size_t)count * sizeof(int32_t));
  sort_short(given, count, ids);
}

// Writes one query's neighbours among the `count` points from `leaf` on. `out` has room for `most` + LEAF.
static int64_t search(searcher *self, int64_t count, int64_t leaf, bool by_distance, int32_t *out) {
  if (!by_distance) {
    const int64_t size = gather(self, count, 2 * leaf, leaf, out, 0);
    if (size <= self->most) {
      if (count > UNSPLIT) sort_ids(out, size);
      return size;
    }
  }
  int64_t size = self->size = 0;
  if (count <= SHORT_LIST) {
    double distances[SHORT_LIST];
    measure(self, leaf, count < LEAF ? count : LEAF, distances);
    measure(self, leaf + 1, count - LEAF, distances + LEAF);
    const int32_t *ids = self->trees->ids + leaf * LEAF;
    for (int64_t i = 0; i < count; i++) {  // With a radius, more than `most` of them are within it.
      self->best[size] = (item){distances[i], ids[i]};
      size += ids[i] != self->left_out;
    }
    sort_nearest(self->best, size, self->most);
    size = size < self->most ? size : self->most;
  } else {
    visit(self, count, 2 * leaf, leaf);
    size = self->size;
    if (by_distance && (size < self->most || size > SHORT_LIST)) sort_nearest(self->best, size, size);
  }
  for (int64_t i = 0; i < size; i++) out[i] = self->best[i].id;
  if (!by_distance) sort_ids(out, size);
  return size;
}

struct fg_nearest {
  int64_t num_queries, num_chunks, num_pairs;
  item *order;       // The queries as they were visited.
  int32_t **lists;   // For each chunk of those, their neighbours one after another.
  int64_t *offsets;  // By query: where its pairs go.
};

static int64_t example_of(const fg_nearest_request *request, int64_t query) {
  int64_t low = 0, high = request->num_examples - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (request->query_offsets[middle + 1] > query) high = middle;
    else low = middle + 1;
  }
  return low;
}

static bool has_room(const fg_nearest_request *request, fg_nearest *found, int64_t new_pairs) {
  return __atomic_add_fetch(&found->num_pairs, new_pairs, __ATOMIC_RELAXED) <= request->most_pairs;
}

// How many points are nearer than the limit. Those of a node that lies wholly within it are not measured.
static int64_t tally(const searcher *self, int64_t count, int64_t node, int64_t leaf) {
  if (!count || bound(self, node).key >= self->limit.key) return 0;
  const double *box = self->trees->boxes + 2 * self->trees->dim * node;
  double farthest = 0;
  for (int64_t axis = 0; axis < self->trees->dim; axis++) {
    const double below = self->query[axis] - box[2 * axis], above = box[2 * axis + 1] - self->query[axis];
    farthest += below > above ? below * below : above * above;
  }
  if (farthest < self->limit.key) return count;
  if (count > LEAF) {
    const int64_t left = left_share(count), right = node + 2 * left / LEAF;
    return tally(self, left, node + 1, leaf) + tally(self, count - left, right, leaf + left / LEAF);
  }
  double distances[LEAF];
  measure(self, leaf, count, distances);
  int64_t within = 0;
  for (int64_t i = 0; i < count; i++) within += distances[i] < self->limit.key;
  return within;
}

// Whether every `step`th query alone gives more than `allowed` pairs.
static bool exceeds(const fg_nearest_request *request, const forest *trees, int64_t step, int64_t allowed) {
  searcher self = {.trees = trees, .limit.key = request->squared_radius < 0 ? INFINITY : request->squared_radius};
  for (int64_t query = 0; query < request->query_offsets[request->num_examples] && allowed >= 0; query += step) {
    const int64_t example = example_of(request, query), leaf = trees->first_leaf[example];
    const int64_t count = request->point_offsets[example + 1] - request->point_offsets[example];
    self.query = request->queries + query * request->dim;
    const int64_t within = tally(&self, count, 2 * leaf, leaf) - (request->left_out != NULL);
    allowed -= within < request->most ? within : request->most;
  }
  return allowed < 0;
}

// Counting is far quicker than searching, and takes no memory. A sample decides whether all queries are counted.
static bool may_fit(const fg_nearest_request *request, const forest *trees, int64_t num_queries) {
  const int64_t step = num_queries / CHUNK + 1;
  return request->most * num_queries <= request->most_pairs || !exceeds(request, trees, step, request->most_pairs / step / 2) ||
         !exceeds(request, trees, 1, request->most_pairs);
}

static bool search_chunk(const fg_nearest_request *request, searcher *self, fg_nearest *found, int64_t chunk) {
  const bool by_distance = request->squared_radius < 0;
  const item limit = by_distance ? (item){INFINITY, INT32_MAX} : (item){request->squared_radius, -1};
  int64_t example = example_of(request, chunk * CHUNK), size = 0, room = 0, counted = 0;
  for (int64_t i = chunk * CHUNK; i < (chunk + 1) * CHUNK && i < found->num_queries; i++) {
    while (request->query_offsets[example + 1] <= i) example++;
    const int64_t query = found->order[i].id, leaf = self->trees->first_leaf[example];
    if (i + 2 < found->num_queries) {  // The queries are visited out of order.
      const int64_t ahead = found->order[i + 2].id;
      __builtin_prefetch(request->queries + ahead * request->dim);
      __builtin_prefetch(found->offsets + ahead + 1);
      if (request->left_out) __builtin_prefetch(request->left_out + ahead);
    }
    self->query = request->queries + query * request->dim;
    self->left_out = request->left_out ? request->left_out[query] : -1;
    self->limit = limit;
    const int64_t count = request->point_offsets[example + 1] - request->point_offsets[example];
    const int64_t added = found->offsets[query + 1] = search(self, count, leaf, by_distance, self->out);
    if (size + added >= room) {
      if (!has_room(request, found, size + added - counted)) return false;
      counted = size + added, room = 2 * counted + LEAF * CHUNK;
      int32_t *larger = realloc(found->lists[chunk], (size_t)room * sizeof(int32_t));
      if (!larger) return false;
      found->lists[chunk] = larger;
    }
    memcpy(found->lists[chunk] + size, self->out, (size_t)added * sizeof(int32_t));
    size += added;
  }
  int32_t *trimmed = realloc(found->lists[chunk], (size_t)(size + 1) * sizeof(int32_t));
  if (trimmed) found->lists[chunk] = trimmed;
  return has_room(request, found, size - counted);
}

static bool search_all(const fg_nearest_request *request, const forest *trees, fg_nearest *found) {
  bool done = true;
#pragma omp parallel num_threads(request->threads) reduction(&& : done)
  {
    searcher self = {.trees = trees, .most = request->most};
    self.best = malloc((size_t)(request->most + SHORT_LIST) * sizeof(item));
    self.out = malloc((size_t)(request->most + LEAF) * sizeof(int32_t));
#pragma omp for schedule(dynamic)
    for (int64_t chunk = 0; chunk < found->num_chunks; chunk++)
      done = done && self.best && self.out && search_chunk(request, &self, found, chunk);
    free(self.best);
    free(self.out);
  }
  return done;
}

static bool plant(const fg_nearest_request *request, const item *order, int64_t *first_leaf, forest *trees) {
  const int64_t *offsets = request->point_offsets;
  for (int64_t i = 0; i < request->num_examples; i++)
    first_leaf[i + 1] = first_leaf[i] + leaves_of(offsets[i + 1] - offsets[i]);
  const size_t leaves = (size_t)first_leaf[request->num_examples] + 1, dim = (size_t)request->dim;
  trees->coordinates = malloc(leaves * dim * LEAF * sizeof(double));
  trees->ids = malloc(leaves * LEAF * sizeof(int32_t));
  trees->boxes = malloc(2 * leaves * 2 * dim * sizeof(double));
  trees->least_ids = malloc(2 * leaves * sizeof(int32_t));
  if (!trees->coordinates || !trees->ids || !trees->boxes || !trees->least_ids) return false;
#pragma omp parallel for schedule(guided) num_threads(request->threads)
  for (int64_t i = 0; i < request->num_examples; i++)
    if (offsets[i + 1] > offsets[i])
      fill(trees, request->points, order + offsets[i], offsets[i + 1] - offsets[i], 2 * first_leaf[i], first_leaf[i]);
  return true;
}

static void fell(forest *trees) {
  free(trees->coordinates);
  free(trees->ids);
  free(trees->boxes);
  free(trees->least_ids);
}

fg_nearest *fg_nearest_search(const fg_nearest_request *request, int64_t *num_pairs) {
  fg_nearest *found = calloc(1, sizeof *found);
  if (!found) return NULL;
  found->num_queries = request->query_offsets[request->num_examples];
  found->num_chunks = (found->num_queries + CHUNK - 1) / CHUNK;
  found->lists = calloc((size_t)found->num_chunks + 1, sizeof(int32_t *));
  found->offsets = calloc((size_t)found->num_queries + 1, sizeof(int64_t));
  // Splitting a small example would prune too little to pay for sorting its results by id again.
  item *order = arranged(request, request->points, request->point_offsets, UNSPLIT);
  const bool own = request->queries == request->points && request->query_offsets == request->point_offsets;
  found->order = own ? order : arranged(request, request->queries, request->query_offsets, TASK);
  int64_t *first_leaf = calloc((size_t)request->num_examples + 1, sizeof(int64_t));
  forest trees = {.dim = request->dim, .first_leaf = first_leaf};
  const bool done = found->lists && found->offsets && found->order && order && first_leaf &&
                    plant(request, order, first_leaf, &trees) && may_fit(request, &trees, found->num_queries) &&
                    search_all(request, &trees, found);
  if (!own) free(order);
  free(first_leaf);
  fell(&trees);
  if (!done) {
    fg_nearest_free(found);
    return NULL;
  }
  for (int64_t query = 0; query < found->num_queries; query++) found->offsets[query + 1] += found->offsets[query];
  *num_pairs = found->offsets[found->num_queries];
  return found;
}

void fg_nearest_write(const fg_nearest *found, int64_t *queries, int64_t *points, int threads) {
  (void)threads;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t chunk = 0; chunk < found->num_chunks; chunk++) {
    const int32_t *list = found->lists[chunk];
    for (int64_t i = chunk * CHUNK; i < (chunk + 1) * CHUNK && i < found->num_queries; i++) {
      const int64_t query = found->order[i].id, end = found->offsets[query + 1];
      for (int64_t at = found->offsets[query]; at < end; at++) queries[at] = query, points[at] = *list++;
    }
  }
}

void fg_nearest_free(fg_nearest *found) {
  for (int64_t chunk = 0; found->lists && chunk < found->num_chunks; chunk++) free(found->lists[chunk]);
  free(found->lists);
  free(found->offsets);
  free(found->order);
  free(found);
}

// Farthest point sampling. `gaps` has each point's squared distance from the sample, and `tops` each node's farthest
// point, both negated so that it comes before the others. A node is skipped if the new point shrinks no gap in it.
static const double TAKEN = 1;

static item take(const searcher *self, double *gaps, item *tops, int64_t count, int64_t node, int64_t leaf) {
  if (-bound(self, node).key < tops[node].key) return tops[node];
  if (count > LEAF) {
    const int64_t left = left_share(count), right = node + 2 * left / LEAF;
    const item a = take(self, gaps, tops, left, node + 1, leaf);
    const item b = take(self, gaps, tops, count - left, right, leaf + left / LEAF);
    return tops[node] = before(a, b) ? a : b;
  }
  const int32_t *ids = self->trees->ids + leaf * LEAF;
  double distances[LEAF], *own = gaps + leaf * LEAF;
  measure(self, leaf, count, distances);
  item top = {TAKEN, INT32_MAX};
  for (int64_t i = 0; i < count; i++) {
    const double gap = ids[i] == self->left_out ? TAKEN : -distances[i];
    const item point = {own[i] = gap > own[i] ? gap : own[i], ids[i]};
    if (before(point, top)) top = point;
  }
  return tops[node] = top;
}

// In many dimensions a tree prunes nothing. But gaps only shrink, so a point need not meet the newer part of the
// sample until its old gap is the widest. The sample is laid out as leaves, and the points wait in a heap.
static bool spread_lazily(const fg_nearest_request *request, int64_t example, int64_t first, int64_t *sample) {
  const int64_t dim = request->dim, start = request->point_offsets[example];
  const int64_t wanted = request->query_offsets[example + 1] - request->query_offsets[example];
  int64_t size = request->point_offsets[example + 1] - start;
  const forest taken = {.dim = dim, .coordinates = calloc((size_t)(leaves_of(wanted) * dim * LEAF + 1), sizeof(double))};
  item *heap = malloc((size_t)(size + 1) * sizeof(item));  // With negated ids, so that the lower one wins a tie.
  int64_t *met = calloc((size_t)size + 1, sizeof(int64_t));
  const bool ready = taken.coordinates && heap && met;
  for (int64_t i = 0; ready && i < size; i++) heap[i] = (item){INFINITY, (int32_t)-i};
  for (int64_t count = 0; ready && count < wanted;) {
    item top = heap[0];
    const int64_t point = count ? -top.id : first - start;
    const searcher self = {.trees = &taken, .query = request->points + (start + point) * dim};
    if (met[point] == count) {
      for (int64_t axis = 0; axis < dim; axis++) taken.coordinates[(count / LEAF * dim + axis) * LEAF + count % LEAF] = self.query[axis];
      sample[count++] = start + point;
      size--;
      sift_down(heap, size, count > 1 ? 0 : point, heap[size]);
      continue;
    }
    while (met[point] < count && top.key == heap[0].key) {
      const int64_t leaf = met[point] / LEAF, filled = count - leaf * LEAF < LEAF ? count - leaf * LEAF : LEAF;
      double distances[LEAF];
      measure(&self, leaf, filled, distances);
      for (int64_t i = 0; i < filled; i++) top.key = distances[i] < top.key ? distances[i] : top.key;
      met[point] = leaf * LEAF + filled;
    }
    sift_down(heap, size, 0, top);
  }
  free(taken.coordinates);
  free(heap);
  free(met);
  return ready;
}

int fg_nearest_spread(const fg_nearest_request *request, const int64_t *firsts, int64_t *sample) {
  if (request->dim > 2 * LANES) {
    bool done = true;
#pragma omp parallel for schedule(dynamic) num_threads(request->threads) reduction(&& : done)
    for (int64_t example = 0; example < request->num_examples; example++)
      done = done && spread_lazily(request, example, firsts[example], sample + request->query_offsets[example]);
    return !done;
  }
  item *order = arranged(request, request->points, request->point_offsets, UNSPLIT);
  int64_t *first_leaf = calloc((size_t)request->num_examples + 1, sizeof(int64_t));
  forest trees = {.dim = request->dim, .first_leaf = first_leaf};
  const bool planted = order && first_leaf && plant(request, order, first_leaf, &trees);
  const size_t leaves = planted ? (size_t)first_leaf[request->num_examples] + 1 : 1;
  double *gaps = malloc(leaves * LEAF * sizeof(double));
  item *tops = malloc(2 * leaves * sizeof(item));
  const bool ready = planted && gaps && tops;
  for (size_t i = 0; ready && i < leaves * LEAF; i++) gaps[i] = -INFINITY;
  for (size_t i = 0; ready && i < 2 * leaves; i++) tops[i] = (item){-INFINITY, 0};
  const int64_t num_examples = ready ? request->num_examples : 0;
#pragma omp parallel for schedule(dynamic) num_threads(request->threads)
  for (int64_t example = 0; example < num_examples; example++) {
    const int64_t count = request->point_offsets[example + 1] - request->point_offsets[example], leaf = first_leaf[example];
    searcher self = {.trees = &trees, .left_out = firsts[example]};
    for (int64_t at = request->query_offsets[example]; at < request->query_offsets[example + 1]; at++) {
      sample[at] = self.left_out;
      self.query = request->points + self.left_out * request->dim;
      self.left_out = take(&self, gaps, tops, count, 2 * leaf, leaf).id;
    }
  }
  free(order);
  free(first_leaf);
  free(gaps);
  free(tops);
  fell(&trees);
  return !ready;
}
