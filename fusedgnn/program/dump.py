"""With FUSEDGNN_DUMP=folder, each form that code takes on its way to a kernel is written there as it is first made."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from fusedgnn.program.expr import Expr, const_value, walk
from fusedgnn.program.form import Program


def write(name: str, suffix: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("FUSEDGNN_DUMP"):
        content = text()
        stem = f"{re.sub(r'[^A-Za-z0-9_.]', '_', name)[:80]}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{stem}.{suffix}").write_text(content, encoding="utf-8")


def listing(program: Program) -> str:
    """One line for each expression. An axis is a letter, a capital one if it is wide."""
    place = {value: f"%{i}" for i, value in enumerate(walk((*program.operands, *program.outputs)))}

    def line(value: Expr) -> str:
        attr = const_value(value) if value.op == "const" else value.attr
        args = [*([] if attr is None else [repr(attr)]), *map(place.__getitem__, value.args)]
        axes = "".join(chr(ord("I" if axis.wide else "i") + program.axes.index(axis)) for axis in value.axes)
        return f"{place[value]} = {value.op}({', '.join(args)})  {value.domain}[{axes}]"

    return "\n".join([*map(line, place), f"return {', '.join(map(place.__getitem__, program.outputs))}\n"])
