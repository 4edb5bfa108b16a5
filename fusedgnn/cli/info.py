"""`fusedgnn info`."""

import platform
from importlib import metadata
from typing import Any

from fusedgnn import __version__
from fusedgnn.cli.output import JsonFlag, print_json, print_rows

_REPORT_VERSION = 1
_PACKAGES = ("torch", "triton", "torch-geometric", "torch-sparse", "ogb")


def info(as_json: JsonFlag = False) -> None:
    """Show the instruction set, compiler, threads and cache that the kernels use here."""
    report = _gather()
    if as_json:
        print_json(report)
        return
    compiler, cache = report["compiler"], report["cache"]
    if compiler:
        compiler = "{version} ({command}), ".format(**compiler) + ("OpenMP" if compiler["openmp"] else "no OpenMP")
    print_rows(
        {
            **{name: version or "not installed" for name, version in report["packages"].items()},
            "processor": report["processor"],
            "data caches": ", ".join(f"{level} {size // 1024:,} KiB" for level, size in report["data_caches"].items()),
            "instruction set": f"{report['target']} (supported: {', '.join(report['supported_targets'])})",
            "prebuilt kernels": "yes" if report["prebuilt"] else "none for this instruction set",
            "compiler": compiler or "none: what is not prebuilt runs on the reference back end",
            "threads": report["threads"],
            "GPUs": ", ".join(report["gpus"]) or "none",
            "cache": f"{cache['folder']} ({cache['bytes'] / 2**20:,.1f} MiB)",
        }
    )


def _gather() -> dict[str, Any]:
    import torch

    from fusedgnn import native
    from fusedgnn.native import sources

    machine, compiler, target = native.machine(), native.find_compiler(), native.current_target()
    folder = native.cache_folder()
    return {
        "version": _REPORT_VERSION,
        "packages": {"fusedgnn": __version__, "python": platform.python_version()}
        | {name: _installed_version(name) for name in _PACKAGES},
        "processor": machine.cpu,
        "data_caches": {"L1": machine.l1, "L2": machine.l2, "L3": machine.l3},
        "target": target.name,
        "supported_targets": [supported.name for supported in native.supported_targets()],
        "prebuilt": (sources.PREBUILT / f"{sources.kernels_name(target)}.so").is_file(),
        "compiler": compiler and {**vars(compiler), "command": " ".join(compiler.command)},
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "cache": {"folder": str(folder), "bytes": sum(f.stat().st_size for f in folder.rglob("*") if f.is_file())},
    }


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
