"""What tuning gains for SpMM at width 128, without and with a choice of visit order."""

import os
import tempfile

from common import FIVE_GRAPHS, GENERATED, cases

from fusedgnn.bench.tables import table

TUNED = "spmm --tuned --peers none"

with tempfile.TemporaryDirectory() as folder:
    os.environ["FUSEDGNN_CACHE"] = folder  # stored winners would change what the other scripts measure
    fixed = cases("tuning", f"{TUNED} --no-reorder --tune-budget 6", FIVE_GRAPHS)
    (free,) = cases("tuning-visit-order", f"{TUNED} --tune-budget 30", (GENERATED,))
gains = {case["data"]: case for case in fixed} | {f"{free['data']}, in any visit order": free}
rows = [(name, f"{case['speedups']['tuned']:.2f}x") for name, case in gains.items()]
print(table(("SpMM at width 128", "Gain from tuning"), rows))
