"""Public data sets by name. Each is fetched into a temporary folder, read, and only then renamed into the cache."""

import hashlib
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import requests
from torch_geometric.data import Data

from fusedgnn.data import limits
from fusedgnn.data.datasets import ogb, planetoid
from fusedgnn.data.files import ARCHIVE_ERRORS
from fusedgnn.native import cache_folder
from fusedgnn.native.files import NO_ROOM, naming_a_full_disk
from fusedgnn.native.leftovers import scratch_folder

TIMEOUT_SECONDS = 30.0
_LAYOUT_VERSION = "v1"
_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
_GNN_BENCHMARK = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"
_TU = "https://www.chrsmrrs.com/graphkerneldatasets"
_OGB = "https://snap.stanford.edu/ogb/data"
_TU_NAMES = ("MUTAG", "ENZYMES", "PROTEINS", "DD", "NCI1", "COLLAB", "IMDB-BINARY", "IMDB-MULTI", "REDDIT-BINARY")
# Of a data set's files, end to end.
SHA256 = {
    "cora": "0ce1f9117972bdd087a19062d3decca8abfdfef042468c282c2b977642e057dd",
    "citeseer": "cbadbc965a18fe92dd73960a02a21e4e098723aebcdbe7e03c407a3971644413",
    "pubmed": "34aaa088b00e246edbc2a4ab7c320063b5b07fc3b9839d5540a663f867238d4a",
}
SOURCES = {
    **{name: [f"{_PLANETOID}/ind.{name}.{part}" for part in planetoid.PARTS] for name in SHA256},
    **{f"amazon-{name}": [f"{_GNN_BENCHMARK}/amazon_electronics_{name}.npz"] for name in ("photo", "computers")},
    **{name: [f"{_TU}/{name}.zip"] for name in _TU_NAMES},
    **{name: [f"{_OGB}/{archive}.zip"] for name, (archive, _, _) in ogb.DATA_SETS.items()},
}


def fetch(name: str, read: Callable[[Path], Data]) -> Data:
    """Read the data set from the cache, downloading it first if it is not there."""
    if (folder := cache_folder() / "datasets" / name).is_dir():
        return _read(read, folder, f"delete {folder} to download it again")
    folder.parent.mkdir(parents=True, exist_ok=True)
    advice = "make room, or set FUSEDGNN_CACHE to another folder"
    with scratch_folder(folder.parent) as scratch, naming_a_full_disk(folder.parent, advice):
        (content := scratch / name / _LAYOUT_VERSION).mkdir(parents=True)
        digest = hashlib.sha256()
        for address in SOURCES[name]:
            _download(address, content / address.rpartition("/")[2], digest)
        if SHA256.get(name) not in (None, digest.hexdigest()):
            raise ValueError(f"{name}: the download differs from the published files, whose SHA-256 is {SHA256[name]}")
        data = _read(read, content.parent, "the download is not usable")  # A proxy's error page must not be cached.
        try:
            content.parent.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another process finished first.
                raise
    return data


def _read(read: Callable[[Path], Data], folder: Path, advice: str) -> Data:
    """The single file or folder that was downloaded or unpacked, or else the folder of them all."""
    entries = [path for path in (folder / _LAYOUT_VERSION).glob("[!.]*") if path.name != "__MACOSX"]
    try:
        return read(entries[0] if len(entries) == 1 else folder / _LAYOUT_VERSION)
    except ValueError as error:
        raise ValueError(f"{error} ({advice})") from error


def _refuse_plain_http(response: Any, **_: Any) -> None:
    if response.is_redirect and not urljoin(response.url, response.headers["location"]).lower().startswith("https://"):
        raise requests.ConnectionError("it redirects to an address without HTTPS")


def _download(address: str, path: Path, digest: Any) -> None:
    address = f"{mirror.rstrip('/')}/{path.name}" if (mirror := os.environ.get("FUSEDGNN_MIRROR")) else address
    if not address.startswith("https://"):
        raise ValueError(f"FUSEDGNN_MIRROR must start with https://, not {mirror!r}")
    try:
        reply = requests.get(address, stream=True, timeout=TIMEOUT_SECONDS, hooks={"response": _refuse_plain_http})
        with reply, path.open("wb") as file:
            reply.raise_for_status()
            for block in reply.iter_content(2**16):
                digest.update(block)
                file.write(block)
                if max(file.tell(), int(reply.headers.get("content-length", 0))) > limits.MAX_DOWNLOAD_BYTES:
                    raise requests.ConnectionError(
                        f"it is larger than the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes"
                    )
    except requests.RequestException as error:
        raise OSError(f"cannot download {address}: {error}; pass the path of a copy, or set FUSEDGNN_MIRROR") from error
    if path.suffix == ".zip":
        try:
            with zipfile.ZipFile(path) as archive:
                limits.check_archive(archive.infolist(), path.stat().st_size, "it")
                for name in filter(re.compile(r"^[/\\]|^.:|(?:^|[/\\])\.\.(?:[/\\]|$)").search, archive.namelist()):
                    raise ValueError(f"{name!r} would be written outside its folder")
                archive.extractall(path.parent)  # Links come out as plain files.
        except ARCHIVE_ERRORS as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            raise ValueError(f"cannot unpack {address}: {error}") from error
        path.unlink()
