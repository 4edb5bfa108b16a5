"""Layers with a network on every edge: a training step beside PyG as written, split by hand, and compiled."""

from common import table

PHOTO = ("amazon-photo.npz",)
LARGEST = "edgeconv,meshgraphnet,egnn,egnn-forces"

table("edge_networks_wide", "edges --models meshgraphnet --widths 512 --peers pyg,pyg-split", PHOTO)
table("edge_networks", "edges", PHOTO)
table("edge_networks_edgeconv", "edges --models edgeconv --widths 64,256", PHOTO)
table("edge_networks_memory", f"edges --models {LARGEST} --peers pyg --memory --first-call", PHOTO)
