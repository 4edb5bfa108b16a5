"""Rewrite the figures of the docs: all of them, or those of the scripts or pages that are named, as in performance.md.

A page holds a script's output between `<!-- benchmarks/NAME.py -->` and `<!-- end -->`. The README comes last, since it
draws on the others' results. A script that fails leaves its earlier output in place.
"""

import re
import subprocess
import sys
import time

from common import ROOT

from fusedgnn import native

PAGES = [*sorted(ROOT.glob("docs/**/*.md")), ROOT / "README.md"]
SECTION = r"(<!-- benchmarks/({})\.py -->\n).*?(<!-- end -->)"
UNTIMED = {"accuracy", "convolution_table", "drawing", "embeddings", "headline", "ogb_projections", "partition_methods"}
ARGUMENTS = {"upstream": ["--install"]}


def sections():
    return [(page, found[1]) for page in PAGES for found in re.findall(SECTION.format(r"\w+"), page.read_text(), re.S)]


def rewrite(page, name, output):
    def filled(found):
        return f"{found[1]}\n{output.strip()}\n\n{found[3]}"

    page.write_text(re.sub(SECTION.format(name), filled, page.read_text(), flags=re.S))


def with_processor(name, output):
    """Scripts can be run one by one, so each table of times says where it comes from. A paper's says so itself."""
    cpu, is_timed = native.machine().cpu, name not in UNTIMED and not name.startswith("paper_")
    return (
        f"{output.strip()}\n\nMeasured on {cpu}, with {native.current_target().name} kernels."
        if is_timed and cpu not in output
        else output
    )


def main(wanted):
    homes = {name: page for page, name in sections()}
    wanted = [name for each in wanted for name in [name for name in homes if homes[name].name == each] or [each]]
    if unknown := set(wanted) - set(homes):
        sys.exit(f"no page holds {', '.join(unknown)}; choose from {', '.join(homes)}")
    failed = []
    for name in wanted or homes:
        start = time.monotonic()
        script = [sys.executable, ROOT / "benchmarks" / f"{name}.py", *ARGUMENTS.get(name, ())]
        run = subprocess.run(script, stdout=subprocess.PIPE, text=True)
        print(f"## {name} ({time.monotonic() - start:.0f} s)\n\n{run.stdout}", flush=True)
        if run.returncode:
            failed.append(name)
        else:
            rewrite(homes[name], name, with_processor(name, run.stdout))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
