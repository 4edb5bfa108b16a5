#include "runtime/cells.h"

#include <math.h>

/* Hoare's selection: afterwards no point before `middle` has a larger key than any from there on. */
static void select_middle(int32_t *order, int64_t count, int64_t middle, const float *keys, int64_t stride)
{
    for (int64_t low = 0, high = count - 1; low < high;) {
        const float pivot = keys[order[middle] * stride];
        int64_t i = low, j = high;
        while (i <= j) {
            while (keys[order[i] * stride] < pivot) i++;
            while (pivot < keys[order[j] * stride]) j--;
            if (i <= j) {
                const int32_t moved = order[i];
                order[i++] = order[j];
                order[j--] = moved;
            }
        }
        if (j < middle) low = i;
        if (middle < i) high = j;
    }
}

static void build(const float *points, int dim, const fg_cells *cells, int64_t cell, int32_t first, int32_t count)
{
    int32_t *order = cells->order + first;
    int longest = 0;
    cells->first[cell] = first;
    cells->count[cell] = count;
    cells->size[cell] = 0;
    for (int axis = 0; axis < dim; axis++) {
        float least = INFINITY, most = -INFINITY;
        double sum = 0;
        for (int32_t i = 0; i < count; i++) {
            const float x = points[(int64_t)order[i] * dim + axis];
            least = x < least ? x : least;
            most = x > most ? x : most;
            sum += x;
        }
        cells->centre[cell * dim + axis] = (float)(sum / count);
        if (most - least > cells->size[cell]) cells->size[cell] = most - least, longest = axis;
    }
    if (count == 1) return;
    const int32_t half = count / 2;
    select_middle(order, count, half, points + longest, dim);
    build(points, dim, cells, cell + 1, first, half);
    build(points, dim, cells, cell + 2 * (int64_t)half, first + half, count - half);
}

void fg_build_cells(const float *points, int64_t num_points, int dim, fg_cells cells)
{
    for (int64_t i = 0; i < num_points; i++) cells.order[i] = (int32_t)i;
    if (num_points) build(points, dim, &cells, 0, 0, (int32_t)num_points);
}

void fg_far_cells(const float *points, int64_t num_points, int dim, fg_cells cells, float opening, int64_t *offsets,
                  int32_t *listed, int threads)
{
    (void)threads;
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (int64_t rank = 0; rank < num_points; rank++) {
        const int64_t point = cells.order[rank];
        int64_t found = 0;
        for (int64_t cell = 0; cell < 2 * num_points - 1;) {
            float squared = 0;
            for (int axis = 0; axis < dim; axis++) {
                const float offset = points[point * dim + axis] - cells.centre[cell * dim + axis];
                squared += offset * offset;
            }
            const int holds_point = rank >= cells.first[cell] && rank < cells.first[cell] + cells.count[cell];
            if (holds_point || cells.size[cell] * cells.size[cell] > opening * opening * squared) {
                cell++; /* into its first half; from the point's own leaf, on to the next cell */
                continue;
            }
            if (listed) listed[offsets[point] + found] = (int32_t)cell;
            found++;
            cell += 2 * (int64_t)cells.count[cell] - 1;
        }
        if (!listed) offsets[point + 1] = found;
    }
}
