/* Prints how many of the sparse kernel's results differ from plain loops'. Small integers make every sum exact. */
#define FG_KERNEL kernel
#include "templates/sparse_features.c"

#include <stdio.h>

static int wrong(int64_t rows, int64_t columns, int64_t width)
{
    real *x = malloc(rows * columns * sizeof(real)), *out = malloc(rows * width * sizeof(real));
    real *weight = malloc(width * columns * sizeof(real)), *of_weight = malloc(width * columns * sizeof(real));
    uint64_t *marks = malloc((columns + WORD - 1) / WORD * rows * sizeof *marks);
    for (int64_t i = 0; i < rows * columns; i++) x[i] = (rows * columns - i) % 23 == 1 ? i % 5 - 2 : 0;
    for (int64_t i = 0; i < width * columns; i++) weight[i] = i % 7 - 3;
#define RUN(task, number, ...) \
    kernel(&(fg_call){.buffers = (void *[]){x, __VA_ARGS__}, .extents = (int64_t[]){task, rows, columns, width, number}, .threads = 1})
    int count = !RUN(SAMPLE, 100, NULL) + RUN(SAMPLE, 10, NULL);
    count += RUN(PRODUCT, 0, marks, out, weight, NULL);
    count += RUN(GRADIENT, 0, marks, of_weight, out);
    for (int64_t c = 0; c < width; c++) {
        for (int64_t r = 0; r < rows; r++) {
            real sum = 0;
            for (int64_t k = 0; k < columns; k++) sum += x[r * columns + k] * weight[c * columns + k];
            count += sum != out[r * width + c];
        }
        for (int64_t k = 0; k < columns; k++) {
            real sum = 0;
            for (int64_t r = 0; r < rows; r++) sum += x[r * columns + k] * out[r * width + c];
            count += sum != of_weight[c * columns + k];
        }
    }
    free(x), free(out), free(weight), free(of_weight), free(marks);
    return count;
}

int main(void) { return printf("%d", wrong(37, 65, 19) + wrong(9, 130, 247) + wrong(8200, 64, 3)) < 0; }
