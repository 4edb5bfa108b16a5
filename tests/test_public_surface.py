"""What users may rely on: as much of the packages and the command as the manual or `--help` shows.

A line of `tests/public_surface.txt` that changes must still serve them, or have its step in `CHANGELOG.md`.
`python -m tests.test_public_surface` writes the file anew.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

import fusedgnn as fg
from fusedgnn.cli import app

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = ("fusedgnn", *(f"fusedgnn.{name}" for name in fg._PACKAGES))
ROOT = PINNED.parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if page.name != "architecture.md"]
CODE = "\n".join(code for page in PAGES for _, code in re.findall(r"(`+)(.+?)\1", page.read_text(), re.DOTALL))


def is_shown(name, value):
    """In a page's code, or in the API reference, which has whatever is documented."""
    is_documented = (callable(value) or hasattr(value, "__get__")) and inspect.getdoc(value)
    is_generated = str(is_documented).startswith(("Alias for field", f"{name}("))
    return (is_documented and not is_generated) or re.search(rf"(?<![\w-]){name}\b", CODE)


def arguments(function):
    """Names, kinds and defaults, without the annotations."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fusedgnn")]
    for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
        value = inspect.getattr_static(cls, member)
        if not is_shown(member, value if member in vars(cls) else None):
            continue
        is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
        yield f"{name}.{member}{arguments(getattr(cls, member)) if is_method else ''}"


def names():
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value, full = getattr(package, name), f"{package.__name__}.{name}"
            if not is_shown(name, value):
                continue
            if not inspect.isclass(value):
                yield full + (arguments(value) if callable(value) else "")
            elif package is fg.nn:  # its arguments are PyG's
                yield full
            else:  # the reference shows no constructor
                yield full + (arguments(value) if re.search(rf"\b{name}\(", CODE) else "")
                yield from members(full, value)


def flags(name, command):
    yield from (f"{name} {spelling}" for each in command.params if not each.hidden for spelling in each.opts)
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{name} {word}", subcommand)


def surface():
    return [*names(), *flags("$ fusedgnn", typer.main.get_command(app))]


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


def api_page():
    """For each package, the names that its section shows, with their arguments if those are shown too."""
    _, *parts = re.split(r"^## `(\S+)`$", (ROOT / "docs/reference/api.md").read_text(), flags=re.MULTILINE)
    return {
        package: dict(re.findall(r"`(\w+)(\(.*?\))?`", " ".join(section.split())))
        for package, section in zip(parts[::2], parts[1::2], strict=True)
    }


def test_the_api_page_has_every_name():
    page = api_page()
    assert sorted(page) == sorted(PACKAGES)
    for line in names():
        package, _, name = line.partition("(")[0].rpartition(".")
        if package in page and name not in page[package]:
            assert getattr(import_module(package), name) is getattr(fg, name, None), f"api.md lacks {package}.{name}"
            assert name in page["fusedgnn"]


def test_the_api_page_has_true_signatures():
    for package, section in api_page().items():
        for name, shown in section.items():
            if shown:
                true = arguments(getattr(import_module(package), name))
                assert true == shown or (shown.endswith(", ...)") and true.startswith(shown[:-4])), name


def test_the_site_has_every_docstring():
    documented = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference/docstrings.md").read_text(), re.MULTILINE))
    for package in map(import_module, PACKAGES):
        names = {name.rpartition(".")[2] for name in documented if package is fg or name.startswith(package.__name__)}
        assert package.__name__ in documented or set(package.__all__) <= names


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
