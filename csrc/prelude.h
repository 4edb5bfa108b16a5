/* Precompiled, and included ahead of a generated kernel that is then linked with a driver.h compiled once.
 * Without it, a kernel's source builds alone. */
#define FG_DRIVER_LINKED
#include "kernel.h"
