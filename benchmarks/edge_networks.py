"""Layers with a network on every edge: a training step beside PyG as written, split by hand, and compiled."""

from common import table

PHOTO = ("amazon-photo.npz",)

table("edge_networks", "edges --widths 128 --memory", PHOTO)
table("edge_networks_edgeconv", "edges --models edgeconv --widths 64,256 --memory", PHOTO)
table("edge_networks_wide", "edges --models meshgraphnet --widths 512 --peers pyg,pyg-split", PHOTO)
