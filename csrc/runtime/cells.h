#include <stdint.h>

/* Barnes-Hut cells as a binary tree of 2n - 1 cells, in depth-first order. Cell c holds `count[c]` of the points
 * in `order`, from `first[c]` on. Each split halves a cell along its longest side, so the depth is logarithmic
 * wherever the points lie. `centre` has `dim` values per cell, and `size` is a cell's longest side. */
typedef struct {
    int32_t *order, *first, *count;
    float *centre, *size;
} fg_cells;

void fg_build_cells(const float *points, int64_t num_points, int dim, fg_cells cells);

/* For each point, the cells that stand for all the other points: those whose size is at most `opening` times their
 * distance. With `listed` NULL, writes how many each point has to offsets[point + 1]; else lists them at offsets[point]. */
void fg_far_cells(const float *points, int64_t num_points, int dim, fg_cells cells, float opening, int64_t *offsets,
                  int32_t *listed, int threads);
