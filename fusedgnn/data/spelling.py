"""What the text in a table's columns stands for: ids as integers or names, numbers with either decimal mark."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal

import numpy as np

from fusedgnn.data.files import excerpt
from fusedgnn.data.rows import is_number

# Given one of a column's texts, the file and line where it first stands.
Locate = Callable[[str], str]

# Also 7.0 and 7.000000e+00, as NumPy and data frames write integers, but not 7.000, which may be seven thousand.
_INTEGER = re.compile(r"[-+]?[0-9]{1,200}(?:[.,](?!000$)0*)?|[-+]?[0-9](?:\.[0-9]{1,40})?e\+?[0-9]{1,2}", re.I)
_MISSING = re.compile(r"na|#?n/a|nan|null|none|#[a-z/0]+[!?]")
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[0-9]+|[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# The mark of countries that write 1.234 for a thousand and more.
_DECIMAL_COMMA_DELIMITER = ";"
_GROUP_MARKS = " '\u2019\xa0\u202f"
_CONVENTIONS = {
    mark: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUP_MARKS}][0-9]{{3}})+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def integer(text: str) -> int | None:
    if text.isascii() and text.isdigit() and len(text) < 20:
        return int(text)
    if not _INTEGER.fullmatch(text):
        return None
    value = Decimal(text.replace(",", "."))
    # A spreadsheet that shows 1.23457E+11 has dropped digits, and with them the difference between ids.
    exact = value == int(value) and int(value.as_tuple().exponent) <= 0
    return int(value) if exact else None


def parse_ids(texts: list[str], kind: str | None, locate: Locate) -> list[int] | list[str]:
    """`texts` are the distinct ids of a file."""
    if kind != "names":
        integers = [integer(text) for text in texts]
        if None not in integers:
            return [value for value in integers if value is not None]
        if kind == "integers" or 2 * sum(map(is_number, texts)) >= len(texts):
            odd = texts[integers.index(None)]
            raise ValueError(
                f"{locate(odd)}: the id {excerpt(odd)} is not a plain whole number; "
                "if the line is no edge, delete it; if ids are to be compared as text, pass ids='names'"
            )
    names = parse_names(texts, locate)
    if kind is None:
        refuse_likely_slips(texts, names, locate, "id", "if it is a node of its own, pass ids='names'")
    return names


def parse_names(texts: list[str], locate: Locate) -> list[str]:
    for text in filter(_NOT_UTF8.search, texts):
        raise ValueError(f"{locate(text)}: the text is not UTF-8; pass its encoding, such as encoding='cp1252'")
    # macOS stores an accent apart from its letter; the name is the same.
    return [unicodedata.normalize("NFC", text) for text in texts]


def looks_missing(text: str) -> bool:
    return not text or _MISSING.fullmatch(text.casefold()) is not None


def refuse_likely_slips(
    texts: list[str], names: list[str], locate: Locate, what: str, fix: str, stray: str = ""
) -> None:
    """Names that look missing, or differ from another only in case, spacing or `stray` characters at their end."""
    spellings: dict[str, str] = {}
    for text, name in zip(texts, names, strict=True):
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(stray)
        other = spellings.setdefault(folded, name)
        if other != name or _MISSING.fullmatch(folded):
            doubt = "a missing value" if other == name else f"another spelling of {excerpt(other)}"
            raise ValueError(f"{locate(text)}: the {what} {excerpt(name)} looks like {doubt}; {fix}")


def _number(text: str, mark: str) -> float | None:
    text = text.replace("\u2212", "-")
    if not _CONVENTIONS[mark].fullmatch(text):
        return None
    return float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))


def has_decimal_point(sample: Iterable[str], decimal: str | None, delimiter: str) -> bool:
    """Whether NumPy, where it can read a column that starts with `sample` at all, reads it right."""
    if decimal:
        return decimal == "."
    return delimiter != _DECIMAL_COMMA_DELIMITER or not all(map(_PERHAPS_THOUSANDS.fullmatch, sample))


def parse_numbers(
    texts: list[str], decimal: str | None, delimiter: str, locate: Locate, what: str, fix: str
) -> np.ndarray:
    """`texts` are the distinct numbers of a file. One decimal mark must explain them all."""
    readings = {mark: [_number(text, mark) for text in texts] for mark in decimal or ".,"}
    valid = [values for values in readings.values() if None not in values]
    if not valid:
        odd = texts[max(values.index(None) for values in readings.values())]
        if any(_number(odd, mark) is not None for mark in ".,"):
            problem = f"does not have the decimal mark of {'decimal=' if decimal else 'the lines above it'}"
        else:
            problem = f"is not a finite number; {fix}"
        raise ValueError(f"{locate(odd)}: the {what} {excerpt(odd)} {problem}")
    if len(valid) == 2:
        for text, with_point, with_comma in zip(texts, *valid, strict=True):
            if with_point != with_comma and ("," in text or delimiter == _DECIMAL_COMMA_DELIMITER):
                raise ValueError(
                    f"{locate(text)}: the {what} {text!r} may be {with_point:g} or {with_comma:g}; "
                    "pass decimal='.' or decimal=','"
                )
    return np.array(valid[0], np.float64)
