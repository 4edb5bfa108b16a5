"""Private names of torch are used in `fusedgnn/compat.py` and nowhere else."""

import ast
import re
from pathlib import Path

import pytest
import torch

from fusedgnn import compat

HOME = Path(compat.__file__)
PRIVATE_PATH = re.compile(r"torch(\.\w+)*[.:]_(?!_)[\w.]+")
# The type of `x` in `x._version` is not in the source, so such a name is known by belonging to one of these.
OBJECTS = (
    torch.empty(0),
    torch.empty(0).untyped_storage(),
    torch.nn.Module(),
    torch.ops.aten.add,
    torch.ops.aten.add.Tensor,
    torch.autograd.Function,
    torch.fx.Graph().placeholder("x"),
    torch.fx.Graph(),
)
PRIVATE_MEMBERS = {name for each in OBJECTS for name in dir(each) if re.match("_[^_]", name)}


def imports(tree):
    """Each import's node, the name that it binds, what that stands for, and the whole path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                yield node, each.asname or root, each.name if each.asname else root, each.name
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield node, each.asname or each.name, f"{node.module}.{each.name}", f"{node.module}.{each.name}"


def private_uses(source):
    tree = ast.parse(source)
    meanings = {name: meaning for _, name, meaning, _ in imports(tree)}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store}
    found = {(node.lineno, path) for node, _, _, path in imports(tree) if PRIVATE_PATH.fullmatch(path)}
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)) if PRIVATE_PATH.fullmatch(text) or text in PRIVATE_MEMBERS:
                found.add((node.lineno, text))
            case ast.Attribute(ast.Name("self"), name) if name in own:
                pass
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]
            ):
                root, dot, rest = ast.unparse(owner).partition(".")
                path = f"{meanings.get(root, root)}{dot}{rest}.{name}"
                if name in PRIVATE_MEMBERS or (path.startswith("torch.") and re.match("_[^_]", name)):
                    found.add((node.lineno, name))
    return sorted(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as tree",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "import torch; torch.cuda._sleep(1)",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "import torch as t; getattr(t.cuda, '_sleep')",
        "import_module('torch._inductor.config')",
        "x.grad._version",
        "vars(module)['_modules']",
        "self._forward_hooks",
        "operator._schema",
    ],
)
def test_each_spelling_is_noticed(source):
    assert private_uses(source)


def test_public_names_and_our_own_are_not():
    assert not private_uses("import torch; torch.__version__; torch.Tensor.add_; self._base = 1; graph._structure")


def test_no_other_file_names_anything_private_of_torch():
    files = [path for path in sorted(HOME.parent.rglob("*.py")) if path != HOME]
    uses = [
        f"{path.relative_to(HOME.parent)}:{line} {name}"
        for path in files
        for line, name in private_uses(path.read_text())
    ]
    # The generator runs without torch, so it cannot import compat. It only asks whether that module is loaded.
    assert [use.rpartition(" ")[2] for use in uses if use.startswith("native/openmp.py")] == ["torch._C"]
    assert len(uses) == 1, "\n".join(uses)


def test_this_torch_has_every_name():
    assert compat.MISSING == []
