"""Public data sets by name. Each is fetched into a temporary folder, read, and only then renamed into the cache."""

import errno
import hashlib
import os
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import urljoin

from torch_geometric.data import Data

from fusedgnn.data import limits
from fusedgnn.data.datasets import ogb, planetoid
from fusedgnn.data.files import ARCHIVE_ERRORS
from fusedgnn.native import cache_folder
from fusedgnn.native.leftovers import scratch_folder

TIMEOUT_SECONDS = 30.0
_LAYOUT_VERSION = "v1"
_BLOCK_BYTES = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Source(NamedTuple):
    base: str
    files: tuple[str, ...]
    sha256: str | None = None  # Of the files, end to end.


class _SizeLimit:
    """Takes the place of pooch's progress bar, which is told the announced size and each block."""

    total = received = 0

    def update(self, count: int) -> None:
        self.received += count
        if max(self.total, self.received) > limits.MAX_DOWNLOAD_BYTES:
            raise ConnectionError(f"it is larger than the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes")

    def reset(self) -> None:
        self.received = 0

    close = reset


_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
_GNN_BENCHMARK = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"
_TU = "https://www.chrsmrrs.com/graphkerneldatasets"
_OGB = "https://snap.stanford.edu/ogb/data"
_TU_NAMES = ("MUTAG", "ENZYMES", "PROTEINS", "DD", "NCI1", "COLLAB", "IMDB-BINARY", "IMDB-MULTI", "REDDIT-BINARY")
_PLANETOID_HASHES = {
    "cora": "0ce1f9117972bdd087a19062d3decca8abfdfef042468c282c2b977642e057dd",
    "citeseer": "cbadbc965a18fe92dd73960a02a21e4e098723aebcdbe7e03c407a3971644413",
    "pubmed": "34aaa088b00e246edbc2a4ab7c320063b5b07fc3b9839d5540a663f867238d4a",
}
SOURCES = {
    **{
        name: Source(_PLANETOID, tuple(f"ind.{name}.{part}" for part in planetoid.PARTS), sha256)
        for name, sha256 in _PLANETOID_HASHES.items()
    },
    **{f"amazon-{of}": Source(_GNN_BENCHMARK, (f"amazon_electronics_{of}.npz",)) for of in ("photo", "computers")},
    **{name: Source(_TU, (f"{name}.zip",)) for name in _TU_NAMES},
    **{
        name: Source(f"{_OGB}/{os.path.dirname(known.archive)}", (f"{os.path.basename(known.archive)}.zip",))
        for name, known in ogb.DATA_SETS.items()
    },
}


def fetch(name: str, read: Callable[[Path], Data]) -> Data:
    """Read the data set from the cache, downloading it first if it is not there."""
    folder = cache_folder() / "datasets" / name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent) as scratch:
            staged = scratch / name
            _download_all(SOURCES[name], staged / _LAYOUT_VERSION)
            # Reading comes first, so that a proxy's error page never stays in the cache.
            try:
                data = read(_content(staged))
            except ValueError as error:
                raise ValueError(f"{name}: the download is not usable: {error}") from error
            try:
                staged.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process finished first.
                    raise
        return data
    try:
        return read(_content(folder))
    except ValueError as error:
        raise ValueError(f"{error} (delete {folder} to download it again)") from error


def _refuse_if_disk_is_full(error: Exception, address: str) -> None:
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        fix = "make room, or set FUSEDGNN_CACHE to another folder"
        raise OSError(error.errno, f"cannot store {address} in {cache_folder()}: {error.strerror}; {fix}") from error


def _content(folder: Path) -> Path:
    """The single file or folder that was downloaded or unpacked, or else the folder of them all."""
    folder = folder / _LAYOUT_VERSION
    entries = [path for path in folder.glob("*") if path.name != "__MACOSX" and not path.name.startswith(".")]
    return entries[0] if len(entries) == 1 else folder


def _download_all(source: Source, folder: Path) -> None:
    import pooch

    if not (base := os.environ.get("FUSEDGNN_MIRROR") or source.base).startswith("https://"):
        raise ValueError(f"FUSEDGNN_MIRROR must start with https://, not {base!r}")
    folder.mkdir(parents=True)
    digest, hooks = hashlib.sha256(), {"response": _refuse_plain_http}
    for name in source.files:
        address, path = f"{base.rstrip('/')}/{name}", folder / name
        try:  # Not through `retrieve`, which tells the user to pass hashes that the publishers do not give.
            pooch.HTTPDownloader(_SizeLimit(), _BLOCK_BYTES, timeout=TIMEOUT_SECONDS, hooks=hooks)(address, path, None)
        except OSError as error:
            _refuse_if_disk_is_full(error, address)
            raise OSError(f"cannot download {address}: {error}; pass a copy's path, or set FUSEDGNN_MIRROR") from error
        digest.update(path.read_bytes() if source.sha256 else b"")
        if path.suffix == ".zip":
            _unpack(path, address)
            path.unlink()
    if source.sha256 not in (None, digest.hexdigest()):
        raise ValueError(f"{base}: its files are not the published ones, whose SHA-256 is {source.sha256}")


def _refuse_plain_http(response: Any, **_: Any) -> None:
    if response.is_redirect and not urljoin(response.url, response.headers["location"]).lower().startswith("https://"):
        raise ConnectionError("it redirects to an address without HTTPS")


def _unpack(path: Path, address: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            limits.check_archive(members, path.stat().st_size, "it")
            for member in members:
                places = (PurePosixPath(member.filename), PureWindowsPath(member.filename))
                if any(place.anchor or ".." in place.parts for place in places):
                    raise ValueError(f"{member.filename!r} would be written outside its folder")
            archive.extractall(path.parent)  # Links come out as plain files.
    except ARCHIVE_ERRORS as error:
        _refuse_if_disk_is_full(error, address)
        raise ValueError(f"cannot unpack {address}: {error}") from error
