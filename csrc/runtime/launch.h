/* Running all passes of a program in one call from Python. */
#include <stdint.h>

#include "call.h"

/* A pass, with all that is known before its tensors are. */
typedef struct {
    int (*kernel)(const void *);
    const int32_t *slots; /* for each of the kernel's buffers, its position among the addresses */
    int32_t num_buffers;
    int64_t edge_work; /* values for each edge and row, which tell whether a second thread pays */
    fg_call call;      /* but for its layout and its buffers */
} fg_pass;

/* Run each pass on its layout. Returns 0, or 1 if memory ran out. */
int fg_run_passes(const fg_pass *passes, int count, const fg_layout *const *layouts, const uintptr_t *addresses);
