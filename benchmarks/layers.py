"""A training step of PyG's usual layers, beside PyG and the best that a user could do without us."""

from common import TWITTER, cases, located, milliseconds, over_the_best, speedup

from fusedgnn.bench import fresh
from fusedgnn.bench.case import OURS, Spec
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload

# Where one sparse product does the work, it is several times faster than compiled gathers and scatters.
PRODUCTS, OTHERS = "gcn,sage-mean", "sage-max,gat,gatv2,transformer"

large = cases("layers-products", f"layers --models {PRODUCTS} --peers pyg,pyg-csr,csr,dgl --budget 5", TWITTER)
large += cases("layers", f"layers --models {OTHERS} --peers pyg,pyg-compiled --budget 4", TWITTER)
small = cases("layers-small", f"layers --models {PRODUCTS},{OTHERS} --peers pyg --budget 0.7", ("pubmed", "cora"))
work, rows = Workload.load(located(*TWITTER)), []
for case in large:
    peak = fresh.measure(Spec("layers", case["width"], True, model=case["model"]), work, OURS)["peak_bytes"]
    others = [speedup(each, "pyg") for each in small if each["model"] == case["model"]]
    gains = speedup(case, "pyg"), over_the_best(case), others[0], others[-1]
    rows.append((case["model"], milliseconds(case), peak >> 20, *gains))
print(table(("Model", "ms", "MiB", "vs PyG", "vs the best rival", "vs PyG on PubMed", "on Cora"), rows))
