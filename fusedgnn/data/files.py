"""Opening input files: decompression, and text in blocks of whole lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import IO, Any

from fusedgnn.data import limits

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# What `zipfile`, and NumPy's parser of array headers, raise on damaged content.
ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)
COMMENT_MARKS = ("#", "%")
ZIP_MAGIC = b"PK\3\4"
BLOCK_BYTES = 2**20
# A row that starts with a failed formula is damaged data, and must not vanish as a comment.
FAILED_FORMULA = r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL)!)"
# Arrow has no xz, and refuses the padding that may follow a gzip stream.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda raw: import_module("pyarrow").input_stream(raw, "zstd"),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def at(path: object, line: int) -> str:
    return f"{path}, line {line}"


def excerpt(text: str) -> str:
    """Quote input for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def cause(error: Exception) -> str:
    """A library's message, on one line."""
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:300]


def warn(message: str) -> None:
    """For a reading that may not be the intended one. The message names the option that settles it."""
    warnings.warn(message, stacklevel=2)


def extra(module: str, name: str, path: Path) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{path}: reading it needs {module}: pip install 'fusedgnn[{name}]'") from error


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(COMMENT_MARKS) and not re.match(FAILED_FORMULA, line.lstrip())


def plain_name(path: Path) -> str:
    """The file's name without the suffix of its compression."""
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


def find(folder: Path, name: str) -> Path | None:
    """The file of this name in the folder, compressed or not."""
    candidates = (folder / (name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def require(folder: Path, name: str) -> Path:
    path = find(folder, name)
    if path is None:
        raise ValueError(f"{folder}: {name} is missing")
    return path


def _unzipped(raw: IO[bytes]) -> IO[bytes]:
    """The only file of a zip archive. An archive of several, such as a workbook, stays as it is."""
    archive = zipfile.ZipFile(raw)
    members = [member for member in archive.infolist() if not re.search(r"/$|__MACOSX|\.DS_Store", member.filename)]
    limits.check_archive(members, raw.seek(0, io.SEEK_END), raw.name)
    raw.seek(0)
    return archive.open(members[0]) if len(members) == 1 else raw


def byte_blocks(
    path: Path, advance: Callable[[int], object] = int, unzip: bool = True, look_ahead: bool = True
) -> Iterator[bytes]:
    """The file's content, decompressed where its first bytes call for it. `advance` hears how far the file is read."""
    try:
        limits.check_file(path.stat().st_size, path)
        with path.open("rb") as raw:
            start, openers = raw.peek(16), _DECOMPRESSORS | ({ZIP_MAGIC: _unzipped} if unzip else {})
            stream = next((opener(raw) for magic, opener in openers.items() if start.startswith(magic)), raw)
            expanded = 0
            while block := stream.read(BLOCK_BYTES):
                expanded += len(block)
                limits.check_expansion(expanded, raw.tell(), path)
                if look_ahead and expanded > limits.MAX_EXPANSION_RATIO * raw.tell():
                    # Suspiciously dense. Decompressing alone finds the limit far sooner than parsing, in no memory.
                    look_ahead = False
                    for _ in byte_blocks(path, unzip=unzip, look_ahead=False):
                        pass
                if look_ahead:
                    limits.check_file(expanded, path)
                advance(raw.tell())
                yield block
    except MemoryError:  # An xz header chooses the size of its dictionary.
        raise ValueError(f"{path}: needs more memory to decompress than there is") from None
    except EOFError:
        raise ValueError(f"{path}: the compressed file is truncated") from None
    except (OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: cannot be read: {cause(error)}") from error


def read_bytes(path: Path, unzip: bool = False) -> bytes:
    return b"".join(byte_blocks(path, unzip=unzip))


def _as_utf8(path: Path, blocks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    start = next(blocks, b"")
    encoding = encoding or json.detect_encoding(start)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for i, text in enumerate(codecs.iterdecode(chain([start], blocks), encoding, "surrogateescape")):
            # Stray bytes are harmless in a comment. They stay visible as escapes, for a reader of names to refuse.
            yield newlines.decode(text if i else text.lstrip("\ufeff")).encode(errors="backslashreplace")
    except UnicodeError:
        raise ValueError(f"{path}: is truncated, or not text in the encoding {encoding}") from None
    yield newlines.decode("", final=True).encode()


def text_blocks(
    path: Path, content: Iterable[bytes], skip: int = 0, encoding: str | None = None, size: int = 0
) -> Iterator[tuple[range, bytes]]:
    """UTF-8 runs of whole lines after the first `skip`, about `size` bytes or more each, with their line numbers."""
    number, rest = 1, b""
    for text in chain(_as_utf8(path, iter(content), encoding), [None]):
        rest += b"\n" * bool(rest and not rest.endswith(b"\n")) if text is None else text
        if b"\0" in (text or b""):
            line = number + rest.count(b"\n", 0, rest.index(b"\0"))
            raise ValueError(f"{at(path, line)}: holds binary data where text is expected")
        end = rest.rfind(b"\n") + 1
        if len(rest) - end > limits.MAX_LINE_LENGTH:
            raise ValueError(f"{at(path, number)}: is longer than {limits.MAX_LINE_LENGTH:,} bytes")
        if text is not None and end < size:
            continue
        # A quoted field may span lines, so its start waits for the next block.
        if text is not None and b'"' in rest and rest.count(b'"', 0, end) % 2:
            opening = rest.rfind(b"\n", 0, rest.rfind(b'"', 0, end)) + 1
            while opening and end - opening < 2**16 and rest.count(b'"', opening, end) % 2 == 0:
                opening = rest.rfind(b"\n", 0, opening - 1) + 1
            end = opening if end - opening < 2**16 else end
        block, rest = rest[:end], rest[end:]
        numbers = range(max(number, skip + 1), number + block.count(b"\n"))
        if numbers:
            yield numbers, block.split(b"\n", numbers.start - number)[-1]
        number = numbers.stop


def numbered_lines(path: Path, skip: int = 0) -> Iterator[tuple[int, str]]:
    for numbers, block in text_blocks(path, byte_blocks(path), skip):
        yield from zip(numbers, block.decode().split("\n"), strict=False)
