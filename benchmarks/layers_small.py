"""A training step on small graphs, where dense products and overheads dominate."""

from common import table

table("layers-small", "layers --budget 0.7", ("pubmed", "cora", "ENZYMES"))
