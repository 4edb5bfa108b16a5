"""The peak memory of a training step, without and with edge features. `--peers pyg` adds PyG's."""

from common import TWITTER, table

MEMORY = "layers --memory --peers none --budget 0"

table("layers-memory", f"{MEMORY} --models gcn,sage-mean,sage-max,gat,gatv2,transformer", TWITTER)
table("layers-edge-features", f"{MEMORY} --models gatv2,transformer --edge-dim 8", TWITTER)
