"""The FusedMM talk's findings and kernel table, beside DGL if it is installed."""

from common import paper

paper("fusedmm")
