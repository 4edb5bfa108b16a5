"""GOSH on ego-Twitter: the time to a link-prediction AUC of 0.95, with and without coarsening; and Jaccard weights."""

from functools import cache, partial

from common import TWITTER, located

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians
from fusedgnn.training.embeddings import HeldOutEdges

WANTED = 0.95
held_out = HeldOutEdges(fg.load(located(TWITTER[0])), share=0.1)
train = partial(fg.algorithms.gosh, held_out.graph, seed=0)


@cache
def auc(**options: int) -> float:
    return held_out.auc(train(**options), by_distance=False)


def fewest_epochs(**options: bool) -> int:
    """By bisection, to within 3%."""
    too_few, enough = 250, 1000
    assert auc(epochs=too_few, **options) < WANTED <= auc(epochs=enough, **options)
    while enough > 1.03 * too_few:
        middle = round((too_few * enough) ** 0.5)
        too_few, enough = (too_few, middle) if auc(epochs=middle, **options) >= WANTED else (middle, enough)
    return enough


variants = {"coarsened": {}, "coarsened, Jaccard": {"jaccard": True}, "not coarsened": {"coarsen": False}}
found = {name: fewest_epochs(**options) for name, options in variants.items()}
seconds = medians({name: partial(train, epochs=found[name], **variants[name]) for name in variants}, 0, 3)
rows = [(name, found[name], f"{seconds[name]:.2f}", f"{auc(epochs=1000, **variants[name]):.3f}") for name in variants]
print(table(("variant", "epochs to 0.95", "seconds", "AUC after 1,000 epochs"), rows))
