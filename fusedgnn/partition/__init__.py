"""Cut a graph into parts for processes, devices or tiles, and plan what they exchange."""

from fusedgnn.partition.footprint import Footprint
from fusedgnn.partition.partitioning import METHODS, partition
from fusedgnn.partition.plan import Columns, Halo, Messages, Partition
from fusedgnn.partition.topology import Topology

__all__ = ["METHODS", "Columns", "Footprint", "Halo", "Messages", "Partition", "Topology", "partition"]
