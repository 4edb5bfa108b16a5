"""A training step on ego-Twitter, beside PyG's. PyG's steps make this the longest script by far."""

from common import TWITTER, table

table("layers", "layers --models gcn,sage-mean,sage-max,gat,gatv2,transformer", TWITTER)
