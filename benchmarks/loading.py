"""Time and peak memory of loading a CSV file of edges with text ids, each run in a new process.

An argument names a folder with another version of the package, which then takes turns with this one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from common import ROOT

ROUNDS = 3
SIZES = [(10**6, 10**5), (10**7, 10**5), (10**7, 10**6)]
# ru_maxrss would start at the parent's peak.
TIMED = """
import re, sys, time, fusedgnn
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
load = fusedgnn.load
before, start = peak(), time.perf_counter()
data = load(sys.argv[1])
print(time.perf_counter() - start, peak() - before)
"""


def write(path, edges, nodes):
    random = np.random.default_rng(0)
    names = pa.array([f"user_{number}" for number in random.permutation(nodes)])
    table = pa.table({end: names.take(random.integers(nodes, size=edges)) for end in ("source", "target")})
    with path.open("wb") as file:
        file.write(b"source,target\n")
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none"))


def measure(version, path):
    environment = os.environ | {"PYTHONPATH": str(version)}
    output = subprocess.check_output([sys.executable, "-c", TIMED, path], env=environment, cwd=path.parent)
    return [float(value) for value in output.split()]


versions = [ROOT, *(Path(folder).resolve() for folder in sys.argv[1:2])]
others = ["Other version, s", "MiB", "Speed-up"] * (len(versions) - 1)
print("| " + " | ".join(["Edges", "Nodes", "Seconds", "us per edge", "Peak MiB", *others]) + " |")
print("|--:" * (5 + len(others)) + "|")
with tempfile.TemporaryDirectory() as folder:
    for edges, nodes in SIZES:
        write(path := Path(folder, "edges.csv"), edges, nodes)
        runs = zip(*([measure(version, path) for version in versions] for _ in range(ROUNDS)), strict=True)
        (seconds, memory), *rivals = ([statistics.median(values) for values in zip(*run, strict=True)] for run in runs)
        cells = [f"{edges:,}", f"{nodes:,}", f"{seconds:.2f}", f"{seconds / edges * 1e6:.2f}", f"{memory:,.0f}"]
        for their_seconds, their_memory in rivals:
            cells += [f"{their_seconds:.2f}", f"{their_memory:,.0f}", f"{their_seconds / seconds:.1f}x"]
        print("| " + " | ".join(cells) + " |", flush=True)
