"""SpMM against torch's two CSR paths."""

from common import FIVE_GRAPHS, TORCH, table

table("spmm", f"spmm --widths 32,47,128,256 {TORCH} --budget 0.5", FIVE_GRAPHS)
