"""How long a new process takes to import the library, and to print the command's help or a usage error."""

import statistics
import subprocess
import sys
import time

ROUNDS = 9
TIMED = "import time, {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
IMPORTS = {
    "`import fusedgnn`, after torch": ("torch", "import fusedgnn"),
    "The same with its operations and back ends": ("torch", "import fusedgnn.ops"),
    "The same with its layers, after PyG": ("torch_geometric.nn", "import fusedgnn.nn"),
}


def command_seconds(arguments, status):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "fusedgnn", *arguments.split()], capture_output=True)
    assert done.returncode == status
    return time.perf_counter() - start


print("| Step | Seconds |\n|---|--:|")
for title, code in IMPORTS.items():
    seconds = [float(subprocess.check_output([sys.executable, "-c", TIMED.format(*code)])) for _ in range(ROUNDS // 2)]
    print(f"| {title} | {statistics.median(seconds):.3f} |")
for arguments, status in (("--help", 0), ("train --model mlp", 1)):
    seconds = [command_seconds(arguments, status) for _ in range(ROUNDS)]
    print(f"| `fusedgnn {arguments}`, the whole process | {statistics.median(seconds):.3f} |")
