#include <stdint.h>

/* A square graph, grouped by target, and what its parts must meet. */
typedef struct {
  const int64_t *offsets;
  const int32_t *sources;
  const int64_t *weights; /* per node; a part's load is their sum */
  int64_t num_nodes, num_parts;
  const int64_t *least, *most; /* per part, the bounds of its load */
  int64_t group;               /* a node stays within its run of this many parts */
  int64_t num_levels;          /* of the topology, outermost first */
  const int64_t *spans;        /* per level, the parts under one branch; the last is 1 */
  const double *costs;         /* per level, of an entry; the least is 1 */
  int64_t per_edge, per_node, per_halo, memory_limit; /* in bytes */
} fg_partition_problem;

/* Improve `assignment` in place by cooling from `temperature` (in entries) while visiting about `work` edges. Then
 * bring loads and memory within their bounds, as far as moves of single nodes can. Returns 0, or 1 if memory ran out. */
int fg_refine_partition(const fg_partition_problem *problem, double temperature, int64_t work, uint64_t seed,
                        int32_t *assignment);
