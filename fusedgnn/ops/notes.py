"""Tell `explain` of work that is not fused, from eager or compiled code."""

import torch

from fusedgnn.backends.log import Place, record


def note(op: str, backend: str, reason: str, place: Place | None = None, module: object = None) -> None:
    if not torch.compiler.is_compiling():
        record(op, backend, reason, at=place, module=module)
    elif not torch.compiler.is_exporting():
        torch.ops.fusedgnn.note(op, backend, reason, torch.empty(0))


# Compiled code runs none of our Python, so it tells by an operator that the compiler may not drop.
_library = torch.library.Library("fusedgnn", "FRAGMENT")
_library.define("note(str op, str backend, str reason, Tensor anchor) -> ()")
_library.impl("note", lambda op, backend, reason, anchor: record(op, backend, reason), "CompositeExplicitAutograd")
torch.library.register_fake("fusedgnn::note", lambda *_: None, lib=_library)
torch.fx.has_side_effect(torch.ops.fusedgnn.note.default)
torch.fx.has_side_effect(torch.ops.fusedgnn.note)
