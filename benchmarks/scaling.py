"""SpMM on one thread and on two."""

from common import TORCH, TWITTER, table

# The thread counts do not take turns, so only long runs even out the machine's swings between them.
table("scaling", f"spmm --threads 1,2 {TORCH} --budget 20", TWITTER)
