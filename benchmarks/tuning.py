"""The tuned schedules against the default ones, without and with a choice of visit order."""

import os
import tempfile

from common import FIVE_GRAPHS, GENERATED, table

TUNED = "spmm --tuned --peers none"

with tempfile.TemporaryDirectory() as folder:
    os.environ["FUSEDGNN_CACHE"] = folder  # stored winners would change what the other scripts measure
    table("tuning", f"{TUNED} --no-reorder --tune-budget 6", FIVE_GRAPHS)
    table("tuning-visit-order", f"{TUNED} --tune-budget 30", (GENERATED,))
