"""What attention holds beside its inputs and outputs on ego-Twitter, forward and backward, at any width."""

from common import TWITTER, cases

from fusedgnn.bench.tables import table

rows = []
for case in cases("memory", "attention --backward --widths 32,128,512 --memory --peers none --repeats 1", TWITTER):
    peak, outputs = case["rivals"]["fusedgnn"]["peak_bytes"], case["output_bytes"]
    rows.append((case["width"], peak >> 20, outputs >> 20, f"{(peak - outputs) / case['edges'] / case['heads']:.1f}"))
print(
    table(("Width", "Peak on ego-Twitter, MiB", "Outputs and gradients, MiB", "Other bytes per edge and head"), rows, 0)
)
