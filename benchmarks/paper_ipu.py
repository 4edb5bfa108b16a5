"""The findings of the IPU report beside ours: an SpMV on a generated mesh, and real graphs cut by their embeddings."""

from common import IMAGES, RESULTS, command, located

GRAPHS = (
    "ego-twitter.mtx.gz",
    "matrices/web-edu.mtx",
    "matrices/blckhole.mtx",
    "meshes/4elt.graph",
    "road-luxembourg.mtx",
)

print(command("bench", "paper", "ipu", "heart", *map(located, GRAPHS), "--output", RESULTS / "ipu"))
for plot in (RESULTS / "ipu").glob("*.png"):
    (IMAGES / plot.name).write_bytes(plot.read_bytes())
