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


def measure(version, path):
    environment = os.environ | {"PYTHONPATH": str(version)}
    output = subprocess.check_output([sys.executable, "-c", TIMED, path], env=environment, cwd=path.parent)
    return [float(value) for value in output.split()]


def medians(runs):
    return [statistics.median(values) for values in zip(*runs, strict=True)]


versions = [ROOT, *(Path(folder).resolve() for folder in sys.argv[1:2])]
titles = ["Edges", "Nodes", "Seconds", "CPU seconds", "Peak MiB", "us per edge"]
titles += ["Other version, s", "CPU s", "MiB", "Speed-up"] * (len(versions) - 1)
print("| " + " | ".join(titles) + " |\n" + "|--:" * len(titles) + "|")
with tempfile.TemporaryDirectory() as folder:
    for edges, nodes in SIZES:
        write(path := Path(folder, "edges.csv"), edges, nodes)
        runs = zip(*([measure(version, path) for version in versions] for _ in range(ROUNDS)), strict=True)
        ours, *others = map(medians, runs)
        cells = [f"{edges:,}", f"{nodes:,}", *map(str.format, FORMATS, ours), f"{ours[0] / edges * 1e6:.2f}"]
        for theirs in others:
            cells += [*map(str.format, FORMATS, theirs), f"{theirs[0] / ours[0]:.1f}x"]
        print("| " + " | ".join(cells) + " |", flush=True)
