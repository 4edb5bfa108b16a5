"""SpMM on one thread and on two."""

from common import TORCH, TWITTER, table

table("scaling", f"spmm --threads 1,2 {TORCH}", TWITTER)
