import json

import pytest

from fusedgnn.cli import main

TINY = "erdos-renyi:nodes=200,edges=1000"
QUICK = ["--repeats", "1", "--features", "8"]


@pytest.fixture
def profile(capsys):
    def run(*arguments):
        status = main(["profile", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_a_sweep_is_measured_projected_and_drawn(profile, tmp_path):
    pytest.importorskip("matplotlib")
    data, plot = tmp_path / "$_{a.txt", tmp_path / "profile.png"
    data.write_text("0 1\n1 2\n2 0\n3 1\n")
    status, out, _ = profile(data, *QUICK, "--widths", "4,16", "--plot", plot, "--json")
    runs = json.loads(out)["runs"]
    assert status == 0
    assert [run["width"] for run in runs] == [4, 16]
    for run in runs:
        assert all(run["measured"]["breakdown"][kind] > 0 for kind in ("sparse", "dense", "glue"))
        assert [each["device"]["name"] for each in run["projected"]] == ["host", "xeon", "a100", "piuma", "ipu"]
    assert all(a["seconds"] < b["seconds"] for a, b in zip(*(run["projected"] for run in runs), strict=True))
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_sampled_training_of_stock_layers(profile):
    options = "--model gat --stock --backward --layers 2 --fanout 3,3 --widths 8 --devices xeon"
    status, out, _ = profile(TINY, *QUICK, *options.split())
    assert status == 0
    assert all(text in out for text in ("with PyG layers", "sampling", "forward and backward", "xeon"))


def test_the_ogb_graphs_need_no_data(profile):
    status, out, _ = profile("--ogb", "--nodes", 500, "--edges", 900, "--widths", 256, "--devices", "a100,piuma,ipu")
    rows = {line.split()[0]: line for line in out.splitlines()[4:]}
    assert (status, len(rows)) == (0, 10)
    assert "needs 235.2 GB" in rows["papers"]
    assert rows["papers"].endswith("piuma")
    assert "needs" not in rows["your"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--widths 8,x", "--widths"),
        ("--nodes 5", "go together"),
        ("demo --ogb", "run no data"),
        ("--devices tpu", "unknown device"),
        ("--devices none --model mlp", "--model must be"),
        ("--devices none --fanout a", "--fanout"),
        ("--devices none --model gat --widths 6", "multiple of"),
    ],
)
def test_bad_options(profile, arguments, message):
    status, out, errors = profile(*arguments.split())
    assert status
    assert not out
    assert message in errors
