"""`make check-gpu`: check the CUDA back end against stock, then time it. The report is rewritten after every case.

Cases run in worker processes, since a fault on a GPU ruins its process. Checks share the GPU, as most of their time
goes into compiling kernels that the timings then find in Triton's cache. Timings have it alone.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any
from unittest import mock

import torch

from fusedgnn.backends.cuda import runtime
from fusedgnn.native import Unavailable, write_atomically
from fusedgnn.native.hardware import core_count
from tests.cuda import gpu_cases

Row = dict[str, Any]
_SECONDS, _CASE_SECONDS = 1800, 300
_MOST_WORKERS = 6


def _serve(connection: Any) -> None:
    while True:
        case = connection.recv()
        try:
            connection.send({"status": "passed", **(case() or {})})
        except Exception as error:
            lacks_pyg = isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("torch_geometric")
            connection.send({"status": "skipped" if lacks_pyg else "failed", "reason": traceback.format_exc(-6)})


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def run(self, case: Callable[[], Any], seconds: float) -> Row:
        with suppress(EOFError, OSError):
            self.connection.send(case)
            if self.connection.poll(seconds):
                return self.connection.recv()
            return {"status": "unfinished", "reason": f"it was stopped after {seconds:.0f} s"}
        self.process.join(5)
        return {"status": "failed", "reason": f"its process ended with the code {self.process.exitcode}"}

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def run_cases(
    cases: Mapping[str, Callable[[], Any]], workers: int, deadline: float, done: Callable[[Row], None]
) -> None:
    """Every case gets a row, whatever becomes of the others."""
    waiting, lock = list(cases), Lock()

    def take() -> str | None:
        with lock:
            return waiting.pop(0) if waiting else None

    def work(_: int) -> None:
        worker = None
        try:
            for name in iter(take, None):
                start, row = time.monotonic(), {"status": "unfinished", "reason": "no time was left"}
                if start < deadline:
                    worker = worker or _Worker()
                    row = worker.run(cases[name], min(deadline - start, _CASE_SECONDS))
                with lock:
                    done({"name": name, "seconds": round(time.monotonic() - start, 1), **row})
                if worker and row["status"] in ("failed", "unfinished"):
                    worker.close()
                    worker = None
        finally:
            if worker:
                worker.close()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))


def main(arguments: Sequence[str] | None = None) -> int:
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/check-gpu.json"))
    parser.add_argument("--small", action="store_true", help="a few cases on tiny graphs, under Triton's interpreter")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time for all cases")
    options = parser.parse_args(arguments)
    if options.small:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        device, triton = runtime.default_device(), runtime.triton()
    except (ValueError, Unavailable) as error:
        parser.error(f"{error} (see --small)")
    phases = [
        {name: case for name, case in cases.items() if options.only in name}
        for cases in gpu_cases.cases(str(device), runtime.interpreting())
    ]
    if not any(phases):
        parser.error(f"no case has {options.only!r} in its name")
    rows: list[Row] = []
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    report = {"version": 1, "device": runtime.device_name(device), **versions, "cases": rows}

    def done(row: Row) -> None:
        rows.append(row)
        print(f"{row['status']:10} {row['name']} ({row['seconds']} s) {row.get('reason', '')}", flush=True)
        with write_atomically(options.out, "w") as file:
            json.dump(report, file, indent=1)

    if runtime.interpreting():  # its times mean nothing, so one worker serves both
        run_cases(phases[0] | phases[1], 1, start + options.seconds, done)
    else:
        # What is measured on a shared GPU must not be kept.
        with TemporaryDirectory() as folder, mock.patch.dict(os.environ, FUSEDGNN_CACHE=folder):
            run_cases(phases[0], min(max(core_count() // 2, 1), _MOST_WORKERS), start + options.seconds / 2, done)
        run_cases(phases[1], 1, start + options.seconds, done)
    print(gpu_cases.table([row for row in rows if "rivals" in row]))
    passed = sum(row["status"] == "passed" for row in rows)
    print(f"{passed} of {len(rows)} cases passed; the report is {options.out}")
    return int(any(row["status"] in ("failed", "unfinished") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
