"""`fps` and random walks beside torch-cluster's, in turns: `python benchmarks/torch_cluster_speed.py [PYTHON]`.

PYTHON is an interpreter that has torch-cluster, which may be built for another torch than ours; by default this one.
"""

import statistics
import subprocess
import sys
import time

import torch


def cases(library):
    torch.manual_seed(0)
    clouds, batch, scan = torch.rand(32 * 1024, 3), torch.arange(32).repeat_interleave(1024), torch.rand(20_000, 3)
    features = torch.rand(2048, 64)
    pairs = (100_000 * torch.rand(2, 500_000) ** 2).long()  # some nodes have thousands of edges
    row, col = torch.cat([pairs, pairs.flip(0)], 1)
    order = (row * 100_000 + col).argsort()
    starts, ends = torch.arange(100_000), col[order]
    offsets = torch.searchsorted(row[order], torch.arange(100_001))
    walk = torch.ops.torch_cluster.random_walk
    return {
        "fps, half of 32 clouds of 1,024": lambda: library.fps(clouds, batch, 0.5),
        "fps, a tenth of 20,000": lambda: library.fps(scan, None, 0.1),
        "fps, half of 2,048 in 64 dimensions": lambda: library.fps(features, None, 0.5),
        "100,000 walks of 20, from a million unsorted edges": lambda: library.random_walk(row, col, starts, 20),
        "The same with p=0.5 and q=2": lambda: library.random_walk(row, col, starts, 20, 0.5, 2.0),
        "100,000 walks of 80 on sorted rows": lambda: walk(offsets, ends, starts, 80, 1.0, 1.0),
        "1,280 walks of 20 on sorted rows, a batch of Node2Vec": lambda: walk(
            offsets, ends, starts[-1280:], 20, 1.0, 1.0
        ),
    }


def serve(is_ours):
    """Names the cases, and then times each one that it is asked for."""
    if is_ours:
        import fusedgnn.sampling as library
        from fusedgnn.companions import operators

        operators.define("WITH_TORCH_CLUSTER")
    else:
        import torch_cluster as library
    steps = cases(library)
    print("\t".join(steps), flush=True)
    for name in sys.stdin:
        start = time.perf_counter()
        steps[name.strip()]()
        print(time.perf_counter() - start, flush=True)


def main(rival=sys.executable):
    from fusedgnn.bench.tables import table  # the rival's interpreter, which also runs this file, may lack it

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = [sys.executable, __file__, "--ours"], [rival, __file__, "--theirs"]
    with subprocess.Popen(commands[0], **pipes) as ours, subprocess.Popen(commands[1], **pipes) as theirs:
        names, _ = (each.stdout.readline().strip().split("\t") for each in (ours, theirs))
        rows = []
        for name in names:
            rounds, end = [], time.monotonic() + 2
            while len(rounds) < 4 or time.monotonic() < end:
                rounds.append([asked(each, name) for each in (ours, theirs)])
            a, b = (1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True))
            rows.append((name, f"{a:,.2f} ms", f"{b:,.2f} ms", f"{b / a:.1f}x"))
    print(table((f"On {torch.get_num_threads()} threads", "fusedgnn", "torch-cluster", "Speed-up"), rows))


def asked(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


if __name__ == "__main__":
    serve("--ours" in sys.argv) if {"--ours", "--theirs"} & {*sys.argv} else main(*sys.argv[1:])
