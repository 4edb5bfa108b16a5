import pytest

from fusedgnn import native
from fusedgnn.native import loading, sources

HEAD = '#define FG_REAL_BITS 32\n#include "kernel.h"\n'
HEADER = "static inline int scaled(int x) { return x * 10; }\n"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A small C tree and an empty folder for prebuilt libraries, in place of the package's."""
    native.ffi()  # It is made once, and must come from the real tree.
    (tmp_path / "csrc/runtime").mkdir(parents=True)
    (tmp_path / "csrc/kernel.h").write_text(f"#ifndef SHARED\n#define SHARED\n{HEADER}#endif\n")
    (tmp_path / "csrc/prelude.h").write_text('#include "kernel.h"\n')
    (tmp_path / "csrc/driver.h").write_text("int driver;\n")
    (tmp_path / "csrc/runtime/one.h").write_text("int one(void);\n")
    (tmp_path / "csrc/runtime/one.c").write_text('#include "one.h"\nint one(void) { return 1; }\n')
    monkeypatch.setattr(sources, "CSRC", tmp_path / "csrc")
    monkeypatch.setattr(sources, "PREBUILT", tmp_path / "prebuilt")
    sources._tree_digest.cache_clear()
    loading._prebuilt_library.cache_clear()
    yield tmp_path
    sources._tree_digest.cache_clear()


@pytest.fixture
def kernels(returning):
    return [returning("scaled(1)", HEAD), returning("scaled(2)", HEAD), returning(3)]


def results(kernels, target):
    return [(kernel.function(native.ffi().NULL), kernel.tier) for kernel in native.load_kernels(kernels, target)]


def test_prebuilt_kernels_need_no_compiler(tree, kernels, monkeypatch):
    commands = []
    original = native.Compiler.run
    monkeypatch.setattr(native.Compiler, "run", lambda *arguments: commands.append(arguments) or original(*arguments))
    libraries = native.build_prebuilt(tree / "prebuilt", lambda target: kernels + kernels, native.platform_targets())
    assert len(libraries) == 1 + len(native.platform_targets())
    assert sum("-include" in command for command in commands) == 2 * len(native.platform_targets())

    commands.clear()
    native.build_prebuilt(tree / "prebuilt", lambda target: kernels, native.platform_targets())
    assert not commands

    monkeypatch.setenv("CC", "false")
    for target in native.supported_targets():
        assert results(kernels, target) == [(10, "prebuilt"), (20, "prebuilt"), (3, "prebuilt")]
    assert hasattr(loading.open_library(str(libraries[0])), "one")


def test_a_target_that_is_not_prebuilt_is_compiled_on_first_use(tree, kernels):
    *others, best = native.supported_targets()
    native.build_prebuilt(tree / "prebuilt", lambda target: kernels, [best])
    assert [path.stem for path in tree.glob("prebuilt/kernels*.so")] == [sources.kernels_name(best)]
    for target in others:
        assert results(kernels[:1], target) == [(10, "jit")]


def test_a_changed_header_makes_everything_built_from_it_stale(tree, kernels):
    target = native.current_target()
    old_runtime, *_ = native.build_prebuilt(tree / "prebuilt", lambda each: kernels, [target])
    (tree / "csrc/kernel.h").write_text(HEADER.replace("x *", "-x *"))
    sources._tree_digest.cache_clear()
    assert results(kernels[:1], target) == [(-10, "jit")]

    # The new header has no guard, so it also cannot be precompiled and then included again.
    libraries = native.build_prebuilt(tree / "prebuilt", lambda each: kernels, [target])
    assert not old_runtime.exists()
    assert sources.kernel_symbol(kernels[0], target).encode() in libraries[1].read_bytes()


def test_a_source_that_does_not_compile_leaves_no_library(tree):
    with pytest.raises(native.Unavailable, match="nonsense"):
        native.build_prebuilt(tree / "prebuilt", lambda target: ["int x = nonsense;"], [native.current_target()])
    assert not list(tree.glob("prebuilt/kernels*"))


def test_declarations_keep_integer_constants_and_drop_other_directives(tree):
    (tree / "csrc/call.h").write_text(
        "#include <stdint.h>\n#define MOST 4 // A limit.\n#define TWICE(x) \\\n  (2 * x)\ntypedef int row[MOST];\n"
    )
    assert " ".join(sources.declarations().split()) == "#define MOST 4 typedef int row[MOST]; int one(void);"
