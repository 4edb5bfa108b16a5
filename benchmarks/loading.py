"""Time and peak memory of loading a CSV file of edges with text ids, each run in a new process."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fusedgnn.bench.tables import table

ROUNDS = 3
SIZES = [(10**6, 10**5), (10**7, 10**5), (10**7, 10**6)]
FORMATS = ("{:.2f}", "{:.2f}", "{:,.0f}")
# ru_maxrss would start at the parent's peak.
TIMED = """
import re, sys, time, fusedgnn
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
load = fusedgnn.load
before, start, cpu = peak(), time.perf_counter(), time.process_time()
data = load(sys.argv[1])
print(time.perf_counter() - start, time.process_time() - cpu, peak() - before)
"""


def write(path, edges, nodes):
    random = np.random.default_rng(0)
    names = pa.array([f"user_{number}" for number in random.permutation(nodes)])
    table = pa.table({end: names.take(random.integers(nodes, size=edges)) for end in ("source", "target")})
    with path.open("wb") as file:
        file.write(b"source,target\n")
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none"))


def measure(path):
    return [float(value) for value in subprocess.check_output([sys.executable, "-c", TIMED, path]).split()]


def row(path, edges, nodes):
    write(path, edges, nodes)
    figures = [statistics.median(values) for values in zip(*(measure(path) for _ in range(ROUNDS)), strict=True)]
    return f"{edges:,}", f"{nodes:,}", *map(str.format, FORMATS, figures), f"{figures[0] / edges * 1e6:.2f}"


with tempfile.TemporaryDirectory() as folder:
    rows = [row(Path(folder, "edges.csv"), *size) for size in SIZES]
print(table(("Edges", "Nodes", "Seconds", "CPU seconds", "Peak MiB", "us per edge"), rows, 0))
