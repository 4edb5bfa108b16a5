"""Opening input files: decompression, encodings, and text as numbered lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fusedgnn.data import limits

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
# What `zipfile`, and NumPy's parser of array headers, raise on damaged content.
ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)
COMMENT_MARKS = ("#", "%")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL)!)")
_BLOCK_BYTES = 2**20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def at(path: Path, line: int) -> str:
    return f"{path}, line {line}"


def excerpt(text: str) -> str:
    """Quote input for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def is_comment(line: str, marks: tuple[str, ...] = COMMENT_MARKS) -> bool:
    """A row that starts with a failed formula, such as #N/A, is damaged data and must not vanish as a comment."""
    line = line.lstrip()
    return line.startswith(marks) and not _SPREADSHEET_ERROR.match(line)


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


def byte_blocks(path: Path, look_ahead: bool = True) -> Iterator[bytes]:
    """The file's content, decompressed where its first bytes call for it."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(16)
            stream = next((opener(raw) for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), raw)
            expanded = 0
            while block := stream.read(_BLOCK_BYTES):
                expanded += len(block)
                limits.check_expansion(expanded, raw.tell(), path)
                if look_ahead and expanded > limits.MAX_EXPANSION_RATIO * raw.tell():
                    # Suspiciously dense. Decompressing alone finds the limit far sooner than parsing, in no memory.
                    look_ahead = False
                    for _ in byte_blocks(path, look_ahead=False):
                        pass
                yield block
    except MemoryError:  # An xz header chooses the size of its dictionary.
        raise ValueError(f"{path}: needs more memory to decompress than there is") from None
    except EOFError:
        raise ValueError(f"{path}: the compressed file is truncated") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def read_bytes(path: Path) -> bytes:
    return b"".join(byte_blocks(path))


def refuse_archive(path: Path) -> None:
    start = next(byte_blocks(path), b"")
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or start[257:262] == b"ustar":
        raise ValueError(f"{path}: is an archive or a workbook; unpack it, or save the sheet as CSV")


def _detect_encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of every digit, delimiter and line end.
    even, odd = start[0:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > max(min(len(start), 4096) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _text_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    blocks = byte_blocks(path)
    start = next(blocks, b"")
    encoding = encoding or _detect_encoding(start)
    # Stray bytes are harmless in a comment. They stay visible as surrogates, for a reader of names to refuse.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True)
    try:
        yield decoder.decode(start).lstrip("\ufeff")
        yield from map(decoder.decode, blocks)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise ValueError(f"{path}: is truncated, or not text in the encoding {encoding}") from None


def line_blocks(path: Path, skip: int = 0, encoding: str | None = None) -> Iterator[tuple[int, list[str]]]:
    """Runs of lines after the first `skip`, each with the number of its first line."""
    number, unfinished = 1, ""
    for text in chain(_text_blocks(path, encoding), [None]):
        if text is None:
            lines = [unfinished] if unfinished else []
        else:
            if "\0" in text:
                line = number + text.count("\n", 0, text.index("\0"))
                raise ValueError(f"{at(path, line)}: holds binary data where text is expected")
            *lines, unfinished = (unfinished + text).split("\n")
            if len(unfinished) > limits.MAX_LINE_LENGTH:
                raise ValueError(f"{at(path, number)}: is longer than {limits.MAX_LINE_LENGTH:,} characters")
        skipped = max(0, skip + 1 - number)
        if skipped < len(lines):
            yield number + skipped, lines[skipped:]
        number += len(lines)


def numbered_lines(path: Path, skip: int = 0, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    for first, lines in line_blocks(path, skip, encoding):
        yield from enumerate(lines, first)
