"""`fusedgnn embed`."""

import inspect
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fusedgnn.cli import flags
from fusedgnn.cli.nodes import Nodes
from fusedgnn.cli.output import JsonFlag, print_json, print_rows, progress_bar, summary
from fusedgnn.cli.tables import PLAIN_TEXT, is_table

_WORD2VEC = (".emb", ".emd", ".vec", ".w2v", *PLAIN_TEXT)

_METHODS = ("force2vec", "gosh", "netmf")


def embed(
    data: flags.Data = "demo",
    method: Annotated[str, Option(help="force2vec, gosh or netmf.")] = "force2vec",
    output: Annotated[Path | None, Option("--output", "-o", help=".npy, .csv, .parquet; else word2vec text.")] = None,
    dim: Annotated[int, Option(min=1)] = 128,
    epochs: Annotated[int | None, Option(min=0, help="Default: force2vec 1200, gosh 1000.")] = None,
    lr: Annotated[float | None, Option(help="Default: force2vec 0.02, gosh 0.025.")] = None,
    negatives: Annotated[int | None, Option(help="Negative samples. Default: force2vec 5, gosh 3, netmf 1.")] = None,
    kernel: Annotated[str | None, Option(help="force2vec: student-t (default) or sigmoid.")] = None,
    batch_size: Annotated[int | None, Option(help="force2vec: nodes in a batch. Default: 256.")] = None,
    coarsen: Annotated[bool | None, Option(help="gosh: train coarser graphs first. Default: yes.")] = None,
    jaccard: Annotated[bool | None, Option("--jaccard", help="gosh: weight steps by Jaccard similarity.")] = None,
    memory_budget: Annotated[str | None, Option(help="gosh: for the vectors in training, such as 2GiB.")] = None,
    window: Annotated[int | None, Option(help="netmf: the length of the longest walk. Default: 10.")] = None,
    columns: Annotated[int | None, Option(help="netmf: columns to sample. Default: all, if few enough.")] = None,
    hold_out: Annotated[
        float,
        Option(min=0, max=0.9, help="Share of edges for link prediction, which trains a second time; 0 skips it."),
    ] = 0.1,
    seed: flags.Seed = 0,
    bipartite: flags.Bipartite = None,
    time_column: flags.TimeColumn = None,
    edge_features: flags.EdgeFeatures = None,
    as_json: JsonFlag = False,
) -> None:
    """Embed the nodes, and score the embedding by node classification and link prediction."""
    flags.check_choice("--method", method, _METHODS)
    flags.check_results(output, data, formats=(".npy", *_WORD2VEC))
    from fusedgnn import algorithms
    from fusedgnn.training import embeddings

    function = getattr(algorithms, method)
    given = {"epochs": epochs, "learning_rate": lr, "negatives": negatives, "kernel": kernel, "budget": memory_budget}
    given |= {"batch_size": batch_size, "coarsen": coarsen, "jaccard": jaccard, "window": window, "columns": columns}
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() - inspect.signature(function).parameters.keys():
        flag = {"learning_rate": "lr", "budget": "memory-budget"}.get(name, name.replace("_", "-"))
        raise ValueError(f"--{flag} does not apply to {method}")
    nodes = Nodes(data, **flags.load_options(bipartite, time_column, edge_features))
    if output and output.suffix.lower() in _WORD2VEC and (spaced := [i for i in nodes.ids if len(str(i).split()) != 1]):
        raise ValueError(f"--output: word2vec text cannot hold the id {spaced[0]!r}; write .npy or .csv")
    seconds = []

    def train(graph: Any) -> Any:
        start = time.perf_counter()
        with progress_bar(method) as advance:
            vectors = function(graph, dim, seed=seed, progress=advance, **options)
        seconds.append(time.perf_counter() - start)
        return vectors

    by_distance = method == "force2vec" and kernel != "sigmoid"
    vectors, scores = embeddings.embed(nodes.data, train, by_distance, hold_out, seed)
    if output:
        _write(output, nodes, vectors.numpy())
    report = nodes.report(method=method, dim=dim, seconds=seconds[-1], **scores, output=output and str(output))
    print_json(report) if as_json else print_rows(summary(report))


def _write(path: Path, nodes: Nodes, vectors: Any) -> None:
    import numpy as np

    from fusedgnn.native import write_atomically

    if is_table(path):
        nodes.write(path, 9, dim=vectors)
        return
    if path.suffix.lower() == ".npy":
        with write_atomically(path) as file:
            np.save(file, vectors)
        if nodes.has_own_ids:
            nodes.write(path.with_suffix(".ids.csv"), row=np.arange(len(vectors)))
        return
    numbers = " ".join(["%.9g"] * vectors.shape[1])
    with write_atomically(path, "w") as file:
        file.write(f"{len(vectors)} {vectors.shape[1]}\n")
        file.writelines(f"{nodes.name(node)} {numbers % tuple(row.tolist())}\n" for node, row in enumerate(vectors))
