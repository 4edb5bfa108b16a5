"""A training step of PyG's usual layers, beside PyG and the best that a user could do without us."""

from common import TWITTER, cases, milliseconds, over_the_best, speedup

from fusedgnn.bench.tables import table

LAYERS = "layers --models gcn,sage-mean,sage-max,gat,gatv2,transformer"

large = cases("layers", f"{LAYERS} --peers pyg,pyg-csr,pyg-compiled,csr,dgl", TWITTER)
peaks = cases("layers-memory", f"{LAYERS} --memory --peers none --budget 0", TWITTER)
small = [cases(f"layers-{graph}", f"{LAYERS} --peers pyg --budget 0.7", (graph,)) for graph in ("pubmed", "cora")]
rows = [
    (
        case["model"],
        milliseconds(case),
        peak["rivals"]["fusedgnn"]["peak_bytes"] >> 20,
        speedup(case, "pyg"),
        over_the_best(case),
        *(speedup(each, "pyg") for each in others),
    )
    for case, peak, *others in zip(large, peaks, *small, strict=True)
]
print(table(("Model", "ms", "MiB", "vs PyG", "vs the best rival", "vs PyG on PubMed", "on Cora"), rows))
