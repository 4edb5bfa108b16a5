"""A graph for the commands that give a result for each node."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusedgnn.cli.output import REPORT_VERSION
from fusedgnn.cli.tables import write_table


class Nodes:
    """A loaded graph, and its nodes' ids as the file spells them."""

    def __init__(self, path_or_name: str, undirected: bool = False, **options: Any) -> None:
        import fusedgnn

        data = self.data = fusedgnn.load(path_or_name, undirected=undirected, **options)
        self.graph = fusedgnn.Graph.from_edge_index(data.edge_index, data.num_nodes)
        first = data.get("first_id", 0)
        ids = data.get("node_id", range(first, first + data.num_nodes))
        self.has_own_ids = "node_id" in data or first != 0
        self.ids: Sequence[Any] = ids.tolist() if hasattr(ids, "tolist") else ids
        is_bipartite = "node_type" in data and "node_id" in data
        self.sides = [("source", "target")[side] for side in data.node_type.tolist()] if is_bipartite else None

    def name(self, node: int) -> Any:
        """Where it must stand alone, an id of a bipartite graph comes after its side: "target:7"."""
        return f"{self.sides[node]}:{self.ids[node]}" if self.sides else self.ids[node]

    def position(self, option: str, text: str) -> int:
        if self.sides:
            found = [node for node, own in enumerate(self.ids) if text in (str(own), self.name(node))]
            if len(found) > 1:
                raise ValueError(f"{option}: both sides have a node {text}; write source:{text} or target:{text}")
            if found:
                return found[0]
        with suppress(ValueError):
            return self.ids.index(text if self.ids and isinstance(self.ids[0], str) else int(text))
        with suppress(ValueError):  # 12 also finds the id typed as 0012.
            return [int(own) for own in self.ids].index(int(text))
        known = f"its ids run from {self.ids[0]} to {self.ids[-1]}" if self.ids else "it has none"
        raise ValueError(f"{option}: {self.data.name} has no node {text}; {known}")

    def report(self, **results: Any) -> dict[str, Any]:
        size = {"nodes": self.data.num_nodes, "edges": self.data.num_edges}
        return {"version": REPORT_VERSION, "data": self.data.name, **size, **results}

    def write(self, path: Path, digits: int | None = None, **results: Any) -> None:
        from fusedgnn.data import to_table

        write_table(path, to_table(self.data, **results), digits)
