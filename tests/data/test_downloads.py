"""Downloads, against an HTTPS server on the loopback interface."""

import hashlib
import http.server
import io
import os
import pickle
import shutil
import signal
import ssl
import subprocess
import threading
import time
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import fusedgnn as fg
from fusedgnn.data import limits
from fusedgnn.data.datasets import downloads
from fusedgnn.native import leftovers
from tests.ogb_folder import write_ogb_folder

TU_FILES = {"MUTAG/MUTAG_A.txt": "1, 2\n", "MUTAG/MUTAG_graph_indicator.txt": "1\n1\n"}


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.before_reply()
        content = self.server.files.get(self.path.removeprefix("/mirror/"))
        self.send_response(302 if self.server.location else 404 if content is None else 200)
        self.send_header("Location", self.server.location)
        self.send_header("Content-Length", str(len(content or b"") + self.server.withheld))
        self.end_headers()
        self.wfile.write(content or b"")
        self.server.after_reply()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(context=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.socket = context.wrap_socket(server.socket, server_side=True) if context else server.socket
    server.files, server.requests, server.withheld, server.location = {}, [], 0, ""
    server.before_reply = server.after_reply = lambda: None
    server.handle_error = lambda *_: None  # Some tests hang up on purpose.
    server.address = f"http{'s' if context else ''}://127.0.0.1:{server.server_port}/mirror/"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -nodes -newkey rsa:2048 -keyout key -out certificate -subj /CN=mirror -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True, capture_output=True)
    return folder / "certificate", folder / "key"


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch, certificate):
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
    with serving(context) as server:
        server.datasets = tmp_path / "cache" / "datasets"
        monkeypatch.setenv("FUSEDGNN_MIRROR", server.address)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate[0]))
        monkeypatch.setenv("FUSEDGNN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        yield server


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_an_archive_is_fetched_once(mirror, tmp_path):
    folder = write_ogb_folder(tmp_path / "served", "link")
    mirror.files["ddi.zip"] = zipped({f"ddi/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*.*")})
    for name in ("ogbl-ddi", "OGBL_DDI"):
        data = fg.load(name)
        assert (data.name, set(data.link_split)) == ("ogbl-ddi", {"train", "valid", "test"})
        assert torch.equal(data.edge_index, fg.load(folder).edge_index)
    assert mirror.requests == ["/mirror/ddi.zip"]
    assert [path.name for path in mirror.datasets.iterdir()] == ["ogbl-ddi"]


def test_planetoid_arrives_whole_or_not_at_all(mirror, monkeypatch):
    parts = dict.fromkeys(("x", "tx", "allx", "y", "ty", "ally"), np.ones((1, 2))) | {"graph": {0: [1], 1: [0]}}
    mirror.files = {f"ind.cora.{part}": pickle.dumps(value) for part, value in parts.items()}
    with pytest.raises(OSError, match=r"ind\.cora\.test\.index: .*404"):
        fg.load("cora")
    assert not any(mirror.datasets.iterdir())
    mirror.files["ind.cora.test.index"] = b"1\n"
    with pytest.raises(ValueError, match="differs from the published files"):
        fg.load("cora")
    assert not any(mirror.datasets.iterdir())
    monkeypatch.setitem(downloads.SHA256, "cora", hashlib.sha256(b"".join(mirror.files.values())).hexdigest())
    assert fg.load("Cora").edge_index.tolist() == [[1, 0], [0, 1]]


def test_the_published_files_have_their_hash(mirror, real_data):
    for name, nodes in (("cora", 2708), ("pubmed", 19_717)):
        mirror.files = {path.name: path.read_bytes() for path in (real_data / name).iterdir()}
        assert fg.load(name).num_nodes == nodes


def test_nothing_is_fetched_over_plain_http(mirror, monkeypatch):
    assert all(address.startswith("https://") for addresses in downloads.SOURCES.values() for address in addresses)
    with serving() as plain:
        plain.files["MUTAG.zip"], mirror.location = zipped(TU_FILES), f"{plain.address}MUTAG.zip"
        with pytest.raises(OSError, match="redirects to an address without HTTPS"):
            fg.load("MUTAG")
        monkeypatch.setenv("FUSEDGNN_MIRROR", plain.address)
        with pytest.raises(ValueError, match="must start with https://"):
            fg.load("MUTAG")
    assert plain.requests == []


def test_an_error_page_is_not_cached(mirror):
    mirror.files["amazon_electronics_photo.npz"] = b"<html>Please sign in</html>"
    with pytest.raises(ValueError, match="the download is not usable"):
        fg.load("amazon-photo")
    content = io.BytesIO()
    np.savez(content, adj_data=[1], adj_indices=[1], adj_indptr=[0, 1, 1], adj_shape=[2, 2])
    mirror.files["amazon_electronics_photo.npz"] = content.getvalue()
    data = fg.load("amazon-photo")
    assert (data.name, data.num_edges) == ("amazon-photo", 2)


@pytest.mark.parametrize(
    ("content", "withheld", "error", "message"),
    [
        (zipped(TU_FILES), 10, OSError, "10 more expected"),
        (zipped(TU_FILES)[:-30], 0, ValueError, "cannot unpack"),
        (zipped(TU_FILES | {"../../../stray.txt": ""}), 0, ValueError, "outside its folder"),
        (zipped(TU_FILES | {"large.txt": "0" * 10**6}), 0, ValueError, "expands to more than"),
    ],
    ids=["cut", "damaged", "escaping", "expanding"],
)
def test_a_bad_archive_leaves_nothing(mirror, monkeypatch, content, withheld, error, message):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1000)
    mirror.files["MUTAG.zip"], mirror.withheld = content, withheld
    with pytest.raises(error, match=message):
        fg.load("mutag")
    assert not any(mirror.datasets.iterdir())


@pytest.mark.parametrize("member", ["../a", "MUTAG/../../../../a", "{tmp}/a", "..\\a", "C:\\a", "\\\\host\\share\\a"])
def test_an_archive_cannot_write_outside_its_folder(mirror, tmp_path, member):
    mirror.files["MUTAG.zip"] = zipped(TU_FILES | {member.format(tmp=tmp_path): "x"})
    with pytest.raises(ValueError, match="outside its folder"):
        fg.load("MUTAG")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_link_in_an_archive_is_not_followed(mirror, tmp_path):
    link = zipfile.ZipInfo("MUTAG/link")
    link.external_attr = 0o120777 << 16
    mirror.files["MUTAG.zip"] = zipped(TU_FILES | {link: str(tmp_path), "MUTAG/link/a": "x"})
    with pytest.raises(ValueError, match="cannot unpack"):
        fg.load("MUTAG")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_download_has_a_limit(mirror):
    mirror.files["MUTAG.zip"], mirror.withheld = bytes(2**17), limits.MAX_DOWNLOAD_BYTES
    with pytest.raises(OSError, match="larger than the limit"):
        fg.load("MUTAG")


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fault", ["ctrl-c", "kill", "full while fetching", "full while unpacking"])
def test_a_fault_leaves_the_cache_as_it_was(mirror, start_child, monkeypatch, fault):
    import resource

    mirror.files["DD.zip"] = zipped({name.replace("MUTAG", "DD"): text for name, text in TU_FILES.items()})
    fg.load("DD")
    before = stored(mirror.datasets)
    filler = bytes(2**18) if fault == "full while unpacking" else np.random.default_rng(0).bytes(2**18)
    mirror.files["MUTAG.zip"] = zipped(TU_FILES | {"MUTAG/README": filler})

    def download():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if fault.startswith("full"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        fg.load("MUTAG")

    released = threading.Event()
    if not fault.startswith("full"):
        mirror.withheld, mirror.after_reply = 1, lambda: released.wait(60)
    child, outcome = start_child(download)
    if not fault.startswith("full"):
        while child.is_alive() and not any(path.stat().st_size for path in mirror.datasets.rglob("*.zip")):
            time.sleep(0.01)
        os.kill(child.pid, signal.SIGKILL if fault == "kill" else signal.SIGINT)
    result = outcome()
    released.set()

    if fault == "kill":
        assert result == -signal.SIGKILL
        assert not (mirror.datasets / "MUTAG").exists()
        monkeypatch.setattr(leftovers, "GRACE_SECONDS", -60)
        leftovers._sweep.cache_clear()
    else:
        assert isinstance(result, KeyboardInterrupt) if fault == "ctrl-c" else "make room" in result.strerror
        assert stored(mirror.datasets) == before
    mirror.withheld = 0
    assert fg.load("MUTAG").num_graphs == 1
    assert sorted(path.name for path in mirror.datasets.iterdir()) == ["DD", "MUTAG"]
    assert stored(mirror.datasets / "DD") == before


def test_a_silent_server_times_out(mirror, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    released = threading.Event()
    mirror.before_reply = lambda: released.wait(10)
    with pytest.raises(OSError, match="timed out"):
        fg.load("MUTAG")
    released.set()


def test_two_downloads_at_once(mirror):
    def let_another_finish_first():
        mirror.before_reply = lambda: None
        fg.load("MUTAG")

    mirror.files["MUTAG.zip"], mirror.before_reply = zipped(TU_FILES), let_another_finish_first
    assert fg.load("MUTAG").num_graphs == 1
    assert (len(mirror.requests), len(list(mirror.datasets.iterdir()))) == (2, 1)


def test_a_damaged_cache_says_what_to_delete(mirror):
    mirror.files["MUTAG.zip"] = zipped(TU_FILES)
    fg.load("MUTAG")
    shutil.rmtree(next((mirror.datasets / "MUTAG").iterdir()))
    with pytest.raises(ValueError, match=r"delete .*MUTAG to download it again"):
        fg.load("MUTAG")


def test_a_path_wins_and_an_unknown_name_lists_the_known(mirror, tmp_path):
    (tmp_path / "cora").write_text("0 1\n")
    assert fg.load("cora").num_edges == 1
    with pytest.raises(ValueError, match=r"'coro' is neither.*demo.*cora.*ogbn-arxiv"):
        fg.load("coro")
    assert mirror.requests == []
