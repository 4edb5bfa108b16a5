"""GraphML, GEXF and GML, through NetworkX, with what its readers would leave out."""

import io
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fusedgnn.data import files
from fusedgnn.data.options import Options
from fusedgnn.data.tables import objects
from fusedgnn.data.tables.edges import Loaded

_OPENING = re.compile(rb"<(graphml|gexf)\b[^>]*\sxmlns|<(graphml|gexf)>|(?m:^)\W*graph\s*\[\s")


def format_of(start: bytes) -> str | None:
    """From the first bytes of a file. Without its zero bytes, UTF-16 shows the same marks."""
    found = _OPENING.search(start[: 2**14].replace(b"\0", b""))
    return found and (found[1] or found[2] or b"gml").decode()


def _read_xml(content: bytes, format: str) -> Any:
    import networkx  # Torch requires it.

    root = ElementTree.fromstring(content)
    if len(graphs := root.findall("{*}graph")) != 1:
        raise ValueError(f"it holds {len(graphs)} graphs; save the one that you want to a file of its own")
    for key in (shared := [key for key in root.findall("{*}key") if key.get("for", "all") == "all"]):
        key.set("for", "node")  # NetworkX ignores the default of a key for all.
    for outer in root.findall(".//{*}graph/..")[1:] if format == "graphml" else ():  # Nested graphs move to the top.
        for inner in outer.findall("{*}graph"):
            outer.remove(inner)
            outer.attrib.pop("yfiles.foldertype", None)
            for edge in inner.findall("{*}edge") if "edgedefault" in inner.attrib else ():
                edge.attrib.setdefault("directed", str(inner.get("edgedefault") == "directed").lower())
            graphs[0].extend(part for part in inner if not part.tag.endswith(("data", "desc")))
    content = ElementTree.tostring(root) if format == "graphml" else content
    graph = getattr(networkx, f"read_{format}")(io.BytesIO(content))
    if graph.number_of_edges() < (count := len(root.findall(".//{*}edge"))):
        raise ValueError(f"only {graph.number_of_edges():,} of its {count:,} edges can be told apart by their ids")
    of_nodes, of_edges = (graph.graph.get(f"{kind}_default", {}) for kind in ("node", "edge"))
    of_edges |= {name: of_nodes[name] for key in shared if (name := key.get("attr.name")) in of_nodes}
    for rows, defaults in ((graph.nodes.values(), of_nodes), (graph.edges.values(), of_edges)):
        for row in rows:
            row.update(defaults | row)
    return graph


def read(path: Path, format: str, options: Options) -> Loaded:
    from networkx import parse_gml

    content = files.read_bytes(path, unzip=True)
    try:
        if format == "gml":
            text = "".join(files.text_blocks(path, iter([content])))
            if "multigraph" not in text:  # NetworkX refuses a repeated edge unless the file announces it.
                text = re.sub(r"(?m)^\s*graph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
        graph = parse_gml(text, label="id") if format == "gml" else _read_xml(content, format)
    except Exception as error:  # Its readers raise nearly anything on a damaged file.
        raise ValueError(f"{path}: cannot be read as {format}: {files.cause(error)}") from error
    # In GML, and in whatever igraph writes, the ids are running numbers, and an attribute holds the user's own.
    is_igraphs = b"Created by igraph" in content[:2000]
    nodes = list(range(len(graph))) if is_igraphs else list(graph)
    for key in ("label", "name") if format == "gml" else ("name",) * is_igraphs:
        names = [attributes.get(key) for attributes in graph.nodes.values()]
        if all(isinstance(name, str | int) for name in names) and len(set(names)) == len(names):
            nodes = [attributes.pop(key) for attributes in graph.nodes.values()]
            break
    for attributes in graph.nodes.values() if format == "gexf" else ():  # For display only.
        attributes.pop("label", None), attributes.pop("viz", None)
    return objects.from_networkx(graph, options, path, objects.own_ids(nodes))
