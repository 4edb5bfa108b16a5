"""Run every convolution of PyG under `accelerate`, and print which are fused."""

import torch
from pyg_convolutions import CONVOLUTIONS, build, inputs

import fusedgnn as fg
from fusedgnn.bench.tables import table

NODES, EDGES, WIDTH = 30, 150, 24


def verdict(name: str) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        layer = fg.accelerate(build(name, WIDTH))
        with fg.explain() as log:
            layer(**inputs(name, torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))))
    except ImportError as error:
        return "not run", str(error)
    reasons = list(dict.fromkeys(entry.reason for entry in log if not entry.fused))
    if reasons:
        return "no", "; ".join(reasons)
    return "yes", "" if type(layer) is CONVOLUTIONS[name] else "a layer of `fusedgnn.nn`"


if __name__ == "__main__":
    verdicts = {name: verdict(name) for name in CONVOLUTIONS}
    print(table(("Convolution", "Fused", "Note"), [(f"`{name}`", *cells) for name, cells in verdicts.items()], 3))
    print(f"\n{sum(fused == 'yes' for fused, _ in verdicts.values())} of {len(verdicts)} are fused.")
