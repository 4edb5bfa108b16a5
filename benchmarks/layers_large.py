"""GATv2 on 30 million edges, where PyG's step does not fit in memory."""

from common import GENERATED, table

table("layers-large", "layers --models gatv2 --memory", (GENERATED,))
