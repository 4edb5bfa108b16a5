"""What a part stores."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from fusedgnn.algorithms.arguments import check_counts

_MOST_BYTES = 2**26  # so that sums over any graph fit 64 bits


@dataclass(frozen=True)
class Footprint:
    """Bytes that a part needs for each thing it holds. The defaults describe a float32 SpMV.

    Attributes:
        per_edge: An index and a value.
        per_node: An owned node's input and output.
        per_halo: The received input of another part's node.
    """

    per_edge: int = 8
    per_node: int = 8
    per_halo: int = 4

    def __post_init__(self) -> None:
        check_counts(0, **asdict(self))
        if max(self.per_edge, self.per_node, self.per_halo) > _MOST_BYTES:
            raise ValueError(f"an edge or a node may take at most {_MOST_BYTES} bytes, which {self} exceeds")

    @classmethod
    def of_width(cls, width: int, element_bytes: int = 4) -> Footprint:
        """The footprint of an SpMM with `width` columns."""
        check_counts(1, width=width, element_bytes=element_bytes)
        return cls(4 + element_bytes, 2 * width * element_bytes, width * element_bytes)


SPMV = Footprint()
