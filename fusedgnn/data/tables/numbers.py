"""Numbers as people write them: with either decimal mark, in groups of thousands, or with a unit."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data.files import excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables.cells import Cells

# Loose on purpose: this tells numbers, however they are spelled, from words.
NUMBER = re.compile("(?i)[-+\u2212]?(?:[.,]?[0-9][0-9.,'\u2019 \xa0\u202f]*(?:e[-+]?[0-9]+)?|nan|inf|infinity)")
MISSING = re.compile(r"(?i)|na|#?n/a|nan|null|none|#[a-z/0]+[!?]")
ANSWERS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_CURRENCY = r"[A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20bf]|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
# A sign or an accountant's bracket, a currency, the number, and a unit.
_MEASURE = re.compile(
    rf"([-+(\u2212]?)\s*({_CURRENCY})?\s*([-+(\u2212]?)([.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9])?)\)?"
    rf"\s*({_CURRENCY}|%|°?[^\W\d_]{{1,8}}(?:/[a-z]+)?)?\)?"
)
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[0-9]+|[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_CONVENTIONS = {
    mark: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '\u2019\xa0\u202f][0-9]{{3}})+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def is_number(text: str) -> bool:
    return NUMBER.fullmatch(text) is not None


def is_measure(text: str) -> bool:
    """A number, with a unit or without."""
    return is_number(text) or _MEASURE.fullmatch(text) is not None


def looks_missing(text: str) -> bool:
    return MISSING.fullmatch(text) is not None


def matches(texts: pa.Array, pattern: re.Pattern[str] | str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{getattr(pattern, 'pattern', pattern)})$")


def read(
    cells: Cells, columns: Sequence[int], options: TextOptions, what: str, fix: str, dtype: type = np.float64
) -> np.ndarray:
    """A row of values for each of the columns, with NaN for the missing. One decimal mark must explain them all."""
    values: np.ndarray = np.empty((len(columns), len(cells)), dtype)
    spelled, odd = [column for column in columns if pa.types.is_string(cells.columns[column].type)], []
    with np.errstate(over="ignore"):
        for row, column in zip(values, columns, strict=True):
            try:
                row[:] = cells.columns[column].cast(pa.float64(), safe=False).to_numpy()
            except pa.ArrowException:
                odd.append(column)
        # The semicolon is the delimiter of countries that write 1.234 for a thousand and more.
        sample = (text for column in spelled for text in cells.columns[column][:200].to_pylist() if is_number(text))
        in_doubt = not options.decimal and cells.delimiter == ";" and all(map(_PERHAPS_THOUSANDS.fullmatch, sample))
        has_commas = any(pc.any(pc.match_substring(cells.text(column), ",")).as_py() for column in odd)
        if odd := sorted({*odd, *spelled}) if in_doubt or has_commas or options.decimal == "," else odd:
            parsed = _parse(cells, odd, options.decimal, in_doubt, what, fix)
            values[[columns.index(column) for column in odd]] = parsed
    cells.refuse(np.isinf(values).any(axis=0), f"the {what} is infinite or too large")
    return values


def _bare(text: str) -> tuple[str, str]:
    """The number and its unit."""
    if is_number(text) or not (found := _MEASURE.fullmatch(text)):
        return ANSWERS.get(text.lower(), text.replace("\u2212", "-")), ""
    sign, unit = "-" if (found[1] + found[3]).strip("+") else "", (found[2] or "") + (found[5] or "")
    return sign + found[4] + ("e-2" if unit == "%" else ""), unit


def _number(text: str, mark: str) -> float | None:
    if _CONVENTIONS[mark].fullmatch(text):
        return float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))
    return np.nan if looks_missing(text) else None


def _parse(cells: Cells, columns: list[int], decimal: str | None, in_doubt: bool, what: str, fix: str) -> np.ndarray:
    codes, texts = cells.distinct(*columns)
    (words, units), codes = zip(*map(_bare, texts), strict=True) if texts else ((), ()), codes.reshape(len(columns), -1)
    readings = [[_number(word, mark) for word in words] for mark in decimal or ".,"]
    if not (valid := [np.array(values) for values in readings if None not in values]):
        odd = max(values.index(None) for values in readings)
        problem = f"is not a finite number; {fix}"
        if any(_number(words[odd], mark) is not None for mark in ".,"):
            problem = f"does not have the decimal mark of {'decimal=' if decimal else 'the other numbers'}"
        raise cells.error(texts[odd], columns, f"the {what} {excerpt(texts[odd])} {problem}")
    for i in np.flatnonzero(np.abs(valid[0] - valid[-1]) > 0):
        if "," in words[i] or in_doubt or "€" in units[i]:
            problem = f"may be {valid[0][i]:g} or {valid[-1][i]:g}; pass decimal='.' or decimal=','"
            raise cells.error(texts[i], columns, f"the {what} {texts[i]!r} {problem}")
    for column, used in zip(columns, codes, strict=True) if any(units) else ():
        examples = list({units[i]: texts[i] for i in np.unique(used) if abs(valid[0][i]) > 0}.values())
        if len(examples) > 1:
            problem = f"{excerpt(examples[0])} and {excerpt(examples[1])} differ in their unit; {fix}"
            raise cells.error(examples[1], [column], f"the {what}s {problem}")
    return valid[0][codes]
