"""The modelled times of the nine OGB graphs, and the map of SpMM's share."""

from common import IMAGES, command

options = "--ogb --widths 256 --devices xeon,a100,piuma,ipu --batch-size 1024"
table = command("profile", *options.split(), "--plot", IMAGES / "spmm-share.png")
print("```text", table[table.index("    graph") :].rstrip(), "```", sep="\n")
