"""What the text in an edge list's columns stands for: ids as integers or names, weights with either decimal mark."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from fusedgnn.data.edge_layout import is_number
from fusedgnn.data.files import excerpt

# Given one of a column's texts, the file and line where it first stands.
Locate = Callable[[str], str]

# Also 7.0 and 7.000000e+00, as NumPy and data frames write integers, but not 7.000, which may be seven thousand.
_INTEGER = re.compile(r"[-+]?[0-9]{1,200}(?:[.,](?!000$)0*)?|[-+]?[0-9](?:\.[0-9]{1,40})?e\+?[0-9]{1,2}", re.I)
_MISSING = re.compile(r"na|#?n/a|nan|null|none|#[a-z/0]+[!?]")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_GROUP_MARKS = " '\u2019\xa0\u202f"
_CONVENTIONS = {
    mark: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUP_MARKS}][0-9]{{3}})+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def _integer(text: str) -> int | None:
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
        integers = [_integer(text) for text in texts]
        if None not in integers:
            return [value for value in integers if value is not None]
        if kind == "integers" or 2 * sum(map(is_number, texts)) >= len(texts):
            odd = texts[integers.index(None)]
            raise ValueError(
                f"{locate(odd)}: the id {excerpt(odd)} is not a plain whole number; "
                "if ids are to be compared as text, pass ids='names'"
            )
    for text in filter(_NOT_UTF8.search, texts):
        raise ValueError(f"{locate(text)}: the text is not UTF-8; pass its encoding, such as encoding='cp1252'")
    # macOS stores an accent apart from its letter; the name is the same.
    names = [unicodedata.normalize("NFC", text) for text in texts]
    if kind is None:
        _refuse_likely_slips(texts, names, locate)
    return names


def _refuse_likely_slips(texts: list[str], names: list[str], locate: Locate) -> None:
    spellings: dict[str, str] = {}
    for text, name in zip(texts, names, strict=True):
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        other = spellings.setdefault(folded, name)
        if other != name or _MISSING.fullmatch(folded):
            doubt = "a missing value" if other == name else f"another spelling of {excerpt(other)}"
            raise ValueError(
                f"{locate(text)}: the id {excerpt(name)} looks like {doubt}; "
                "if it is a node of its own, pass ids='names'"
            )


def _number(text: str, mark: str) -> float | None:
    text = text.replace("\u2212", "-")
    if not _CONVENTIONS[mark].fullmatch(text):
        return None
    return float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))


def parse_weights(texts: list[str], decimal: str | None, point_is_usual: bool, locate: Locate) -> np.ndarray:
    """`texts` are the distinct weights of a file. One decimal mark must explain them all."""
    readings = {mark: [_number(text, mark) for text in texts] for mark in decimal or ".,"}
    valid = [values for values in readings.values() if None not in values]
    if not valid:
        odd = texts[max(values.index(None) for values in readings.values())]
        if any(_number(odd, mark) is not None for mark in ".,"):
            problem = f"does not have the decimal mark of {'decimal=' if decimal else 'the lines above it'}"
        else:
            problem = "is not a finite number; to leave the column out, pass columns=(source, target)"
        raise ValueError(f"{locate(odd)}: the weight {excerpt(odd)} {problem}")
    if len(valid) == 2:
        for text, with_point, with_comma in zip(texts, *valid, strict=True):
            if with_point != with_comma and ("," in text or not point_is_usual):
                raise ValueError(
                    f"{locate(text)}: the weight {text!r} may be {with_point:g} or {with_comma:g}; "
                    "pass decimal='.' or decimal=','"
                )
    return np.array(valid[0], np.float64)
