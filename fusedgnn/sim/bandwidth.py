"""The bandwidth model of Adiletta et al. (2023), equations 1 to 5: memory traffic with no reuse, over bandwidth."""

from typing import NamedTuple

from fusedgnn.sim.devices import Device


class Traffic(NamedTuple):
    """Bytes read and written, and floating-point operations."""

    read: float
    written: float
    flops: float

    @property
    def bytes(self) -> float:
        return self.read + self.written


def spmm_traffic(
    nodes: int,
    edges: int,
    width: int,
    *,
    offset_bytes: int = 8,
    index_bytes: int = 4,
    weight_bytes: int = 4,
    value_bytes: int = 4,
) -> Traffic:
    """Equations 1 to 4: the CSR arrays and a feature vector per edge are read, and one per node is written."""
    if min(nodes, edges, width) < 0:
        raise ValueError(f"nodes, edges and width must not be negative, but are {nodes}, {edges} and {width}")
    csr = (nodes + 1) * offset_bytes + edges * (index_bytes + weight_bytes)
    return Traffic(csr + width * edges * value_bytes, width * nodes * value_bytes, 2 * edges * width)


def product_traffic(rows: int, inner: int, columns: int, value_bytes: int = 4) -> Traffic:
    """A dense product that reads each factor once."""
    return Traffic((rows + columns) * inner * value_bytes, rows * columns * value_bytes, 2 * rows * inner * columns)


def memory_seconds(device: Device, traffic: Traffic) -> float:
    """Equation 5: the time that `traffic` takes at the device's full bandwidth."""
    return traffic.read / device.bandwidth + traffic.written / device.write_bandwidth


def roofline_seconds(device: Device, traffic: Traffic) -> float:
    """The longer of the memory's time and the arithmetic's at the device's dense rate."""
    return max(memory_seconds(device, traffic), traffic.flops / device.flops)
