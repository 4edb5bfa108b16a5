"""The report, which is also the JSON file, and its Markdown table."""

import json
import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fusedgnn import __version__, native
from fusedgnn.bench.case import OURS, REPORT_VERSION, TUNED
from fusedgnn.bench.runner import Method, Row
from fusedgnn.bench.tables import table_of

_PACKAGES = ("torch", "torch-geometric", "torch-sparse", "scipy")
_SWITCHES = ("THP_MEM_ALLOC_ENABLE", "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OMP_PROC_BIND")
_LABELS = ("data", "case", "width", "threads")


def start(command: str, method: Method, device: torch.device) -> dict[str, Any]:
    compiler = native.find_compiler()
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {
        "version": REPORT_VERSION,
        "command": command,
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else native.machine().cpu,
        "target": "cuda" if device.type == "cuda" else native.current_target().name,
        "compiler": compiler and compiler.version,
        "packages": {"fusedgnn": __version__, "python": platform.python_version(), **installed},
        "environment": {name: os.environ.get(name) for name in _SWITCHES},
        "method": asdict(method),
        "cases": [],
    }


def store(report: dict[str, Any], file: Path | None) -> None:
    if file:
        with native.write_atomically(file, "w") as stream:
            json.dump(report, stream, indent=1, allow_nan=False)


def summarise(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """The speed-up over each rival, across the cases in which it ran."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for name, ratio in row["speedups"].items():
            ratios.setdefault(name, []).append(ratio)
    return {
        name: {"geometric_mean": statistics.geometric_mean(values), "least": min(values), "cases": len(values)}
        for name, values in ratios.items()
    }


def varying(rows: Sequence[Row]) -> list[str]:
    """The fields that tell these rows apart."""
    return [key for key in _LABELS if len({row[key] for row in rows}) > 1] or ["data"]


def heading(report: dict[str, Any]) -> str:
    first, torch_version = report["cases"][0], report["packages"]["torch"]
    options = ["forward and backward" if first["backward"] else "forward"]
    if report["command"] == "spmm":
        options += [first["reduce"], "weighted" if first["weighted"] else "unweighted"]
    same = (key for key in ("model", "width", "threads", "edge_dim") if len({row[key] for row in report["cases"]}) == 1)
    options += [f"{key} {first[key]}" for key in same if first[key]]
    huge_pages = ", THP_MEM_ALLOC_ENABLE=1" * (report["environment"]["THP_MEM_ALLOC_ENABLE"] == "1")
    machine = f"{report['processor']}, {report['target']}, torch {torch_version}{huge_pages}"
    return f"{report['command']}: {', '.join(options)}\n{machine}"


def flops_per_second(row: Row) -> float:
    return row["flops"] / row["rivals"][OURS]["seconds"]


def _number(value: float) -> str:
    return f"{value:,.{sum(abs(value) < limit for limit in (100, 10, 1))}f}"


def _ratio_title(name: str) -> str:
    return "tuning gain" if name == TUNED else f"vs {name}"


def _cells(row: Row, report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "error" in row:
        yield f"{OURS} ms", "failed its check"
        return
    for name, result in row["rivals"].items():
        if "seconds" in result:
            yield f"{name} ms", _number(1000 * result["seconds"])
        else:
            size = f" ({result['estimated_bytes'] / 2**30:,.0f} GiB)" if "estimated_bytes" in result else ""
            yield f"{name} ms", result["skipped"] + size
    ours = row["rivals"][OURS]
    if "seconds" not in ours:
        return
    if row["flops"]:
        yield "GFLOP/s", _number(flops_per_second(row) / 1e9)
    for name, ratio in row["speedups"].items():
        yield _ratio_title(name), f"{_number(ratio)}x"
    if len(report["method"]["threads"]) > 1:
        same = (other for other in report["cases"] if all(other[key] == row[key] for key in _LABELS[:-1]))
        yield "scaling", f"{next(same)['rivals'][OURS]['seconds'] / ours['seconds']:.2f}x"
    for roofs in report.get("limits", ()):
        if roofs["threads"] == row["threads"]:
            intensity = row["flops"] / row["traffic_bytes"]
            roof = min(roofs["flops_per_second"], intensity * roofs["bytes_per_second"])
            yield "FLOP/byte", _number(intensity)
            yield "share of roof", f"{flops_per_second(row) / roof:.0%}"
            yield "gathered GB/s", _number(4 * row["edges"] * row["width"] / ours["seconds"] / 1e9)
    for name, result in row["rivals"].items():
        if result.get("peak_bytes") is not None:
            yield f"{name} MiB", _number(result["peak_bytes"] / 2**20)
    if report["method"]["memory"] and ours.get("peak_bytes") is not None and not row["model"]:
        yield "outputs MiB", _number(row["output_bytes"] / 2**20)
        rest = (ours["peak_bytes"] - row["output_bytes"]) / (row["edges"] * row["heads"])
        yield "other bytes per edge and head", _number(rest)
    if "first_call_seconds" in row:
        yield "first call s", _number(row["first_call_seconds"])


def progress_line(row: Row, report: dict[str, Any]) -> str:
    results = row.get("error") or ", ".join(f"{title} {text}" for title, text in _cells(row, report))
    return f"{row['data']} {row['case']}, width {row['width']}, threads {row['threads']}: {results}"


def markdown(report: dict[str, Any]) -> str:
    labels = list(dict.fromkeys(["data", *varying(report["cases"])]))
    lines = [{key: str(row[key]) for key in labels} | dict(_cells(row, report)) for row in report["cases"]]
    if len(lines) > 1 and report["summary"]:
        for key in ("geometric_mean", "least"):
            means = {_ratio_title(name): f"{_number(found[key])}x" for name, found in report["summary"].items()}
            lines.append({"data": key.replace("_", " "), **means})
    table = table_of(lines, 1 + ("case" in labels), padded=True)
    roofs = "".join(
        f"\nthreads {found['threads']}: memory {found['bytes_per_second'] / 1e9:.1f} GB/s, "
        f"FMA peak {found['flops_per_second'] / 1e9:.0f} GFLOP/s"
        for found in report.get("limits", ())
    )
    return f"{heading(report)}{roofs}\n\n{table}"
