#include <stdint.h>

/* Order the nodes of a square graph so that each community's come together. Returns the share of the edges that
 * stay within a community of at most `largest` nodes, or -1 if memory ran out. */
double fg_community_order(const int64_t *offsets, const int32_t *neighbours, int64_t num_nodes, int64_t largest,
                          int32_t *order);
