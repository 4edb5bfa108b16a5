"""SparCity's report D3.4, "Topology-aware Heterogeneous Multi-level Partitioner" (2024)."""

from fusedgnn.data import load
from fusedgnn.graph import Graph
from fusedgnn.papers.ipu import embedding, figures, findings, meshes
from fusedgnn.papers.ipu.runs import Runs, tiles_for
from fusedgnn.papers.study import Setup, Study
from fusedgnn.partition import cutters
from fusedgnn.sim import Ipu

GENERATED = "heart"  # the name of the generated matrix
_TILES, _QUICK_TILES = Ipu.tiles // 16, 2  # the partitioners' time grows with the matrix


def run(setup: Setup) -> Study:
    """The first of the user's graphs is the matrix of the SpMV. Any others are cut by their embeddings."""
    cutters.library("metis")  # before any work is done
    name, *others = setup.data or [GENERATED]
    small = {other: _loaded(other) for other in others} or _generated(setup.quick)
    if name == GENERATED:
        tiles = _QUICK_TILES if setup.quick else _TILES
        matrix, name = meshes.finite_volume_matrix(tiles), "a generated tetrahedral mesh"
    else:
        matrix = _loaded(name)
        tiles, name = tiles_for(matrix), f"`{name}`"
    runs, cuts = Runs(matrix, tiles), embedding.compare(small)
    figures.write_all(setup.folder, runs)
    basis = (
        f"Counts are exact, and times are simulated. The matrix is {name}, with {matrix.num_targets:,} rows and "
        f"{matrix.num_edges:,} non-zeros. A chip has {tiles:,} tiles, so that it is as full as a GC200 with heart05."
    )
    tables = {
        "SpMV, with the memory and the volume (sent and received) of a tile": runs.table(),
        "Four parts: the KiB that each sends to the others": runs.message_table(),
        "Edges cut by sorting embeddings, as a multiple of those cut by METIS": embedding.cut_table(cuts),
    }
    return Study(basis, [*findings.findings(runs), *embedding.findings(cuts)], tables, [findings.FITTED])


def _loaded(source: str) -> Graph:
    data = load(source)
    return Graph.from_edge_index(data.edge_index, data.num_nodes)


def _generated(quick: bool) -> dict[str, Graph]:
    nodes = 200 if quick else 20_000
    social = _loaded(f"communities:nodes={nodes},edges={10 * nodes},community_size={nodes // (4 if quick else 40)}")
    return {"communities": social, "mesh": meshes.face_graph(nodes)}
