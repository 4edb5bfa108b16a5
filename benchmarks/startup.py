"""How long a new process takes to import the library, and to print the command's help."""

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


def help_seconds():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fusedgnn", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


print("| Step | Seconds |\n|---|--:|")
for title, code in IMPORTS.items():
    seconds = [float(subprocess.check_output([sys.executable, "-c", TIMED.format(*code)])) for _ in range(ROUNDS // 2)]
    print(f"| {title} | {statistics.median(seconds):.3f} |")
print(f"| `fusedgnn --help`, the whole process | {statistics.median(help_seconds() for _ in range(ROUNDS)):.3f} |")
