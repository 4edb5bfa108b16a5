"""The HBM paper's findings: time against budget, and searches on modelled GPUs."""

from common import paper

paper("hbm")
