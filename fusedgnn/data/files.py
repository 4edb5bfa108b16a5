"""Opening input files: their bytes, decompressed within the limits, and their text in blocks of whole lines."""

import codecs
import io
import json
import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from fusedgnn.data import limits

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# What `zipfile`, and NumPy's parser of array headers, raise on damaged content.
ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)
ZIP_MAGIC = b"PK\3\4"
BLOCK_BYTES = 2**20
_PROGRESS_BYTES = 2**23


def at(path: object, line: int) -> str:
    return f"{path}, line {line}"


def excerpt(text: str) -> str:
    """Quote input for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def cause(error: Exception) -> str:
    """A library's message, on one line."""
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:300]


def plain_name(path: Path) -> str:
    """The file's name without the suffix of its compression."""
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


def find(folder: Path, name: str) -> Path | None:
    """The file of this name in the folder, compressed or not."""
    return next((path for suffix in ("", *COMPRESSED_SUFFIXES) if (path := folder / (name + suffix)).is_file()), None)


def require(folder: Path, name: str) -> Path:
    if (path := find(folder, name)) is None:
        raise ValueError(f"{folder}: {name} is missing")
    return path


def _unzipped(raw: IO[bytes], size: int) -> IO[bytes]:
    """The only file of a zip archive. An archive of several, such as a workbook, stays as it is."""
    archive = zipfile.ZipFile(raw)
    members = [member for member in archive.infolist() if not re.search(r"/$|__MACOSX|\.DS_Store", member.filename)]
    limits.check_archive(members, size, "the archive")
    raw.seek(0)
    return archive.open(members[0]) if len(members) == 1 else raw


def _expanded(path: Path, unzip: bool) -> Iterator[tuple[bytes, int, int]]:
    """Each block, with the number of bytes that have come out so far, and the number that went in."""
    from xopen import xopen

    try:
        with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as raw:  # Nameless: the content decides.
            is_zip, count = unzip and raw.peek(4).startswith(ZIP_MAGIC), 0
            with _unzipped(raw, path.stat().st_size) if is_zip else xopen(raw, "rb", threads=0) as stream:
                while block := stream.read(BLOCK_BYTES):
                    yield block, (count := count + len(block)), raw.tell()
    except Exception as error:  # Each decompressor has its own.
        raise ValueError(f"{path}: is truncated or damaged, or cannot be read: {cause(error)}") from error


def byte_blocks(path: Path, unzip: bool = True, shows_progress: bool = False) -> Iterator[bytes]:
    from rich.console import Console
    from rich.progress import track

    limits.check_memory(2 * (size := path.stat().st_size), path)  # A table is held as text and as numbers at once.
    console, is_scanned = Console(stderr=True), False
    is_quiet = not (shows_progress and console.is_terminal and size >= _PROGRESS_BYTES)
    blocks, total = _expanded(path, unzip), None if plain_name(path) != path.name else -(-size // BLOCK_BYTES)
    for block, count, read in blocks if is_quiet else track(blocks, "reading", total, console=console, transient=True):
        if not is_scanned and count > limits.MAX_EXPANSION_RATIO * read:
            is_scanned = True  # Decompressing alone finds the limit far sooner than parsing, and in no memory.
            for _, *counts in _expanded(path, unzip):
                limits.check_expansion(counts[0], counts[1], path)
        limits.check_memory(2 * count, path)
        yield block


def read_bytes(path: Path, unzip: bool = False) -> bytes:
    return b"".join(byte_blocks(path, unzip))


def text_blocks(path: Path, content: Iterator[bytes], encoding: str | None = None, size: int = 0) -> Iterator[str]:
    """Runs of whole lines, about `size` characters or more each."""
    start, rest = next(content, b""), ""
    try:  # Stray bytes are harmless in a comment. They stay visible as escapes, for a reader of names to refuse.
        bytes(4).decode(encoding := encoding or json.detect_encoding(start), "ignore")  # Refuses codecs such as zip.
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
        for block in chain([start], content, [b""]):
            rest += decoder.decode(block, final=not block).removeprefix("\ufeff" if block is start else "")
            rest += "\n" if rest and not block and not rest.endswith("\n") else ""
            if len(rest) - (end := rest.rfind("\n") + 1) > limits.MAX_LINE_LENGTH:
                raise ValueError(f"{path}: has a line of more than {limits.MAX_LINE_LENGTH:,} characters")
            if end > (size if block else 0):
                text, rest = rest[:end], rest[end:]
                yield text if text.isascii() else text.encode(errors="backslashreplace").decode()
    except (UnicodeError, LookupError):
        raise ValueError(f"{path}: is truncated, or not text in the encoding {encoding}") from None
