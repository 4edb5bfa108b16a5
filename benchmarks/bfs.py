"""Breadth-first search against SciPy, NetworKit (if it is installed) and our own top-down search."""

import sys

from common import TWITTER, located

from fusedgnn.cli import main

sys.exit(main(["bench", "bfs", located(TWITTER[0]), "graph500:scale=20", located("road-luxembourg.mtx")]))
