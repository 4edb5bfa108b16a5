"""SpMM with torch's own huge pages switched on, which shows what the kernels alone give."""

import os

from common import FIVE_GRAPHS, TORCH, table

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
table("spmm-huge-pages", f"spmm --widths 32,128 {TORCH} --budget 0.5", FIVE_GRAPHS)
