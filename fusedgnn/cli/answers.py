"""`fusedgnn predict` and `fusedgnn recommend`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from fusedgnn.cli import flags
from fusedgnn.cli.output import REPORT_VERSION, JsonFlag, print_json, print_rows, summary
from fusedgnn.cli.tables import write_table

ModelArgument = Annotated[Path, Argument(exists=True, dir_okay=False, help="A file from train --save.")]
Output = Annotated[Path | None, Option("--output", "-o", help="A .csv or .parquet file. Default: CSV on the screen.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]


def predict(
    model: ModelArgument,
    data: flags.Data,
    feature_file: flags.FeatureFile = None,
    output: Output = None,
    time_column: flags.TimeColumn = None,
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Score the nodes of a graph with a saved model."""
    _check(output, as_json, model, data, feature_file)
    from fusedgnn import training

    table = training.predict(model, data, device=device, **flags.load_options(None, time_column, None, feature_file))
    _deliver(table, output, as_json)


def recommend(
    model: ModelArgument,
    data: flags.Data,
    feature_file: flags.FeatureFile = None,
    top: Annotated[int, Option(min=1, help="How many for each user or node.")] = 10,
    node: Annotated[list[str] | None, Option(help="Only for this user or node; may be repeated.")] = None,
    output: Output = None,
    time_column: flags.TimeColumn = None,
    bipartite: Annotated[bool | None, Option(hidden=True)] = None,  # The model knows, but train's flags should work.
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """List each user's best unseen items, or each node's likeliest new links."""
    _check(output, as_json, model, data, feature_file)
    from fusedgnn import training

    options = flags.load_options(bipartite, time_column, None, feature_file)
    _deliver(training.recommend(model, data, top=top, nodes=node or None, device=device, **options), output, as_json)


def _check(output: Path | None, as_json: bool, *inputs: str | Path | None) -> None:
    if as_json and output is None:
        raise BadParameter("the table needs an --output, to leave standard output to the report", param_hint="--json")
    flags.check_results(output, *inputs)


def _deliver(table: Any, output: Path | None, as_json: bool) -> None:
    write_table(output, table, 9)
    report = {"version": REPORT_VERSION, "rows": len(table), "columns": table.column_names, "output": str(output)}
    if output:
        print_json(report) if as_json else print_rows(summary(report))
