"""GOSH on ego-Twitter: the time to a link-prediction AUC of 0.95, with and without coarsening; and Jaccard weights."""

import statistics
from functools import partial
from itertools import count

from common import TWITTER, located

import fusedgnn as fg
from fusedgnn.bench.runner import interleave
from fusedgnn.training.embeddings import HeldOutEdges

WANTED = 0.95
held_out = HeldOutEdges(fg.load(located(TWITTER[0])), share=0.1)
train = partial(fg.algorithms.gosh, held_out.graph, seed=0)


def fewest_epochs(**options: bool) -> tuple[int, float]:
    """Among numbers that grow by a quarter."""
    tries = (round(100 * 1.25**step) for step in count())
    return next((n, auc) for n in tries if (auc := held_out.auc(train(epochs=n, **options), False)) >= WANTED)


variants = {"coarsened": {}, "coarsened, Jaccard": {"jaccard": True}, "not coarsened": {"coarsen": False}}
found = {name: fewest_epochs(**options) for name, options in variants.items()}
seconds = interleave({name: partial(train, epochs=found[name][0], **variants[name]) for name in variants}, 0, 3)
print("| variant | epochs | AUC | seconds | AUC after 1,000 epochs |\n|---|--:|--:|--:|--:|")
for name, (epochs, auc) in found.items():
    final = held_out.auc(train(**variants[name]), False)
    print(f"| {name} | {epochs} | {auc:.3f} | {statistics.median(seconds[name]):.2f} | {final:.3f} |")
