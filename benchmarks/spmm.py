"""SpMM against the faster of torch's two CSR paths."""

from itertools import groupby

from common import FIVE_GRAPHS, cases

from fusedgnn.bench.tables import table

WIDTHS = (32, 47, 128, 256)


def cell(case):
    return f"{1e3 * case['rivals']['fusedgnn']['seconds']:,.1f} ms, {min(case['speedups'].values()):.1f}x"


found = cases(
    "spmm", f"spmm --widths {','.join(map(str, WIDTHS))} --peers torch-csr,torch-reduce --budget 0.5", FIVE_GRAPHS
)
rows = [(graph, *map(cell, own)) for graph, own in groupby(found, lambda case: case["data"])]
print(table(("Graph", *(f"Width {width}" for width in WIDTHS)), rows))
