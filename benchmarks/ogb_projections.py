"""The modelled times of the nine OGB graphs, and the map of SpMM's share."""

from common import IMAGES, command

table = command(
    "profile", "--ogb", "--widths", 256, "--devices", "xeon,a100,piuma,ipu", "--plot", IMAGES / "spmm-share.png"
)
print("```text", table[table.index("    graph") :].rstrip(), "```", sep="\n")
