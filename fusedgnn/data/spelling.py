"""What the text in a table stands for: titles, names, numbers with either decimal mark, and dates."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import distinct
from fusedgnn.data.files import excerpt, warn
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables import Cells

# Given one of a column's texts, the file and line where it first stands.
Locate = Callable[[str], str]

# Loose on purpose: this tells numbers, however they are spelled, from words.
NUMBER = re.compile("(?i)[-+\u2212]?(?:[.,]?[0-9][0-9.,'\u2019 \xa0\u202f]*(?:e[-+]?[0-9]+)?|nan|inf|infinity)")
MISSING = re.compile(r"(?i)|na|#?n/a|nan|null|none|#[a-z/0]+[!?]")
ANSWERS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
DATE = re.compile(
    r"(?i)(?:\d{4}([-/.])\d\d?\1\d\d?|(\d\d?)([-/.])(\d\d?)\3(\d{4}|(?<!\.)\d\d)"
    r"|(?=.*\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))"
    r"(?:\d\d?\.?[- ][a-z]+|[a-z]+\.? \d\d?),?[- ]\d\d(?:\d\d)?)"
    r"(?:,?[ T]\d\d?:.*)?"
)
# A spreadsheet counts days from 30 December 1899. These are the years 1927 to 2099.
_SERIAL = re.compile(r"(?:[1-6][0-9]{4}|7[0-2][0-9]{3})(?:[.,][0-9]+)?")
_SERIAL_OF_1970 = 25_569
SECONDS_PER_DAY = 86_400
# The values of date_format that say what such numbers are.
SERIAL, PLAIN_NUMBER = "serial", "number"
NEO4J_TITLE = re.compile(r"(?i)(.*):(start_id|end_id|id|label|type|ignore)(\(.*\))?")
_NEO4J_TYPE = re.compile(r"(?i):(?:int|long|short|byte|float|double|boolean|string|date|datetime)$")
# Also 7.0 and 7.000000e+00, as NumPy and data frames write integers, but not 7.000, which may be seven thousand.
_INTEGER = re.compile(r"[-+]?[0-9]{1,200}(?:[.,](?!000$)0*)?|[-+]?[0-9](?:\.[0-9]{1,40})?e\+?[0-9]{1,2}", re.I)
_R_INTEGER = re.compile(r"-?[1-9](?:\.[0-9]{1,4})?e\+[01][0-9]")
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[0-9]+|[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_NOT_UTF8 = r"\\udc[89a-f][0-9a-f]"
_GROUP_MARKS = " '\u2019\xa0\u202f"
_CONVENTIONS = {
    mark: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUP_MARKS}][0-9]{{3}})+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def is_number(text: str) -> bool:
    return NUMBER.fullmatch(text) is not None


def is_date(text: str, date_format: str | None) -> bool:
    with suppress(ValueError, re.error):
        return bool(DATE.fullmatch(text) or ((pattern := pattern_of(date_format)) and datetime.strptime(text, pattern)))
    return False


def pattern_of(date_format: str | None) -> str | None:
    return None if date_format in (SERIAL, PLAIN_NUMBER) else date_format


def may_be_serials(cells: Cells, column: int) -> bool:
    """Whether every value could be a date that a spreadsheet has written as a number."""

    def fit(texts: Iterable[str]) -> bool:
        present = [text for text in map(str.strip, texts) if not looks_missing(text)]
        return all(map(_SERIAL.fullmatch, present))

    first = cells.columns[column][:200].drop_null().cast(pa.string()).to_pylist()
    return fit(first) and fit(texts := texts_of(cells, column)[1]) and not all(map(looks_missing, texts))


def warn_of_serials(cells: Cells, column: int) -> None:
    warn(
        f"{cells.path}: the column {cells.title(column)!r} was taken for numbers, but looks like a spreadsheet's "
        f"dates; pass date_format={SERIAL!r} if it is, or else date_format={PLAIN_NUMBER!r}"
    )


def looks_missing(text: str) -> bool:
    return MISSING.fullmatch(text) is not None


def matches(texts: pa.Array, pattern: re.Pattern[str] | str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{getattr(pattern, 'pattern', pattern)})$")


def listing(titles: Iterable[str]) -> str:
    titles = list(titles)
    return ", ".join(titles[:8]) + f" and {len(titles) - 8:,} more" * (len(titles) > 8)


def normal_title(title: str) -> str:
    """Only its letters and digits; of Neo4j's "name:ID(Person)" the keyword, and of "weight:float" the name."""
    keyword = NEO4J_TITLE.fullmatch(title)
    return re.sub(r"[\W_]", "", (keyword[2] if keyword else _NEO4J_TYPE.sub("", title)).lower())


def is_untitled(title: str) -> bool:
    """pandas gives an untitled column this name when it reads a file, and keeps it when it writes one."""
    return re.fullmatch(r"(?i)|unnamed: [0-9.]+", title) is not None


def find_columns(
    option: str, columns: Sequence[int | str], header: list[str] | None, width: int, where: object
) -> list[int]:
    """The positions of the columns that an option names. A title may differ in case, or lack Neo4j's type."""
    chosen, titles = [], header or []
    places: dict[str, list[int]] = {}
    for i, title in enumerate(titles):
        places.setdefault(title, []).append(i)
    for column in columns:
        if isinstance(column, int) and column >= width:
            raise ValueError(f"{where}: {option}= names position {column}, but there are {width}, counted from 0")
        found = [column] if isinstance(column, int) else places.get(column)
        found = found or [i for i, title in enumerate(titles) if is_titled(title, str(column))]
        if len(found) != 1:
            listed = excerpt(", ".join(titles)) if titles else "absent"
            raise ValueError(f"{where}: {option}= names {column!r}, but the header is {listed}")
        chosen += found
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{where}: {option}= names one column twice")
    return chosen


def is_titled(title: str, name: str) -> bool:
    return name.casefold() in (title.casefold(), _NEO4J_TYPE.sub("", title).casefold())


def has_titles(row: list[str], columns: Sequence[object]) -> bool:
    """Whether `row` is the header that options with titles among their `columns` expect."""
    wanted = [column for column in columns if isinstance(column, str)]
    return bool(wanted) and all(any(is_titled(title, name) for title in row) for name in wanted)


def integer(text: str) -> int | None:
    if text.isascii() and text.isdigit() and len(text) < 20:
        return int(text)
    if not _INTEGER.fullmatch(text):
        return None
    value = Decimal(text.replace(",", "."))
    # A spreadsheet that shows 1.23457E+11 has dropped digits. R writes 1e+05 only where that is shorter, and exact.
    is_from_r = _R_INTEGER.fullmatch(text) and len(text) < len(str(int(value)))
    return int(value) if value == int(value) and (is_from_r or int(value.as_tuple().exponent) <= 0) else None


def refuse_stray_bytes(texts: pa.Array, locate: Locate) -> None:
    for text in texts.filter(pc.match_substring_regex(texts, _NOT_UTF8))[:1].to_pylist():
        raise ValueError(f"{locate(text)}: the text is not UTF-8; pass its encoding, such as encoding='cp1252'")


def parse_names(texts: pa.Array, locate: Locate) -> pa.Array:
    refuse_stray_bytes(texts, locate)
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    # macOS stores an accent apart from its letter; the name is the same.
    return pa.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()], pa.string())


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def refuse_likely_slips(texts: pa.Array, names: pa.Array, locate: Locate, what: str, fix: str, stray: str = "") -> None:
    """Names that look missing, or differ from another only in case, spacing or `stray` characters at their end."""
    lower = pc.ascii_lower(names)
    are_plain = not stray and not pc.any(matches(lower, rf"{MISSING.pattern}|(?s:.*(?:[^ -~]|  ).*)")).as_py()
    if are_plain and (lower.equals(names) or len(distinct.encode(pa.chunked_array([lower]))[1]) == len(names)):
        return
    spellings: dict[str, str] = {}
    for text, name in zip(texts.to_pylist(), names.to_pylist(), strict=True):
        other = spellings.setdefault(key := folded(name).rstrip(stray), name)
        if other != name or (key and looks_missing(key)):
            doubt = "a missing value" if other == name else f"another spelling of {excerpt(other)}"
            raise ValueError(f"{locate(text)}: the {what} {excerpt(name)} looks like {doubt}; {fix}")


def texts_of(cells: Cells, *columns: int) -> tuple[np.ndarray, list[str]]:
    """For each cell, column after column, its position among the distinct texts; and those in order of appearance."""
    chunks = [chunk for column in columns for chunk in cells.text(column).chunks]
    encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode().combine_chunks()
    return encoded.indices.to_numpy(), [text.strip() for text in encoded.dictionary.to_pylist()]


def numbers(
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
        odd = sorted({*odd, *spelled}) if in_doubt or has_commas or options.decimal == "," else odd
        if odd:
            codes, texts = texts_of(cells, *odd)
            present = np.array([not looks_missing(text) for text in texts], bool)
            words = [ANSWERS.get(text.lower(), text) for text, kept in zip(texts, present, strict=True) if kept]
            parsed, locate = np.full(len(texts), np.nan), partial(cells.locate, columns=odd, titled=what != "weight")
            parsed[present] = _parse_numbers(words, options.decimal, in_doubt, locate, what, fix)
            values[[columns.index(column) for column in odd]] = parsed[codes].reshape(len(odd), -1)
    cells.refuse(np.isinf(values).any(axis=0), f"the {what} is infinite or too large")
    return values


def _number(text: str, mark: str) -> float | None:
    text = text.replace("\u2212", "-")
    if not _CONVENTIONS[mark].fullmatch(text):
        return None
    return float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))


def _parse_numbers(texts: list[str], decimal: str | None, in_doubt: bool, locate: Locate, what: str, fix: str) -> list:
    readings = {mark: [_number(text, mark) for text in texts] for mark in decimal or ".,"}
    valid = [values for values in readings.values() if None not in values]
    if not valid:
        odd = texts[max(values.index(None) for values in readings.values())]
        if any(_number(odd, mark) is not None for mark in ".,"):
            problem = f"does not have the decimal mark of {'decimal=' if decimal else 'the other numbers'}"
        else:
            problem = f"is not a finite number; {fix}"
        raise ValueError(f"{locate(odd)}: the {what} {excerpt(odd)} {problem}")
    for text, with_point, with_comma in zip(texts, valid[0], valid[-1], strict=True):
        if with_point != with_comma and ("," in text or in_doubt):
            raise ValueError(
                f"{locate(text)}: the {what} {text!r} may be {with_point:g} or {with_comma:g}; "
                "pass decimal='.' or decimal=','"
            )
    return valid[0]


def seconds(cells: Cells, column: int, date_format: str | None) -> np.ndarray:
    """Dates as seconds since 1970, with NaN for the missing. A time without a zone is taken for UTC."""
    from dateutil import parser

    are_serials, date_format = date_format == SERIAL, pattern_of(date_format)
    for zone in () if date_format else (None, "UTC"):  # Dates with a type, and ISO 8601.
        with suppress(pa.ArrowException):
            if not pa.types.is_integer((dates := cells.columns[column]).type):
                dates = dates.cast(pa.timestamp("us", zone), safe=False)
                return dates.cast(pa.int64()).to_numpy() / 1e6
    codes, texts = texts_of(cells, column)
    # In 01/02/2024 only other rows can show which is the day. Where dots stand between, it comes first.
    short = [found for text in texts if (found := DATE.fullmatch(text)) and found[2]]
    day_first = any(int(found[2]) > 12 or found[3] == "." for found in short)
    is_settled = day_first != any(int(found[4]) > 12 for found in short)
    for found in () if date_format else short:
        if len(found[5]) == 2 or not (is_settled or int(found[2]) == int(found[4])):
            raise ValueError(
                f"{cells.locate(found[0], [column])}: the order of day, month and year in {excerpt(found[0])} "
                "is unclear; pass date_format=, such as '%d/%m/%Y' or '%m/%d/%Y'"
            )
    parsed, serials = np.full(len(texts), np.nan), []
    for i, text in enumerate(texts):
        if not date_format and _SERIAL.fullmatch(text):
            parsed[i] = round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * SECONDS_PER_DAY)
            serials.append(text)
            continue
        try:
            if date_format and not looks_missing(text):
                moment = datetime.strptime(text, date_format)
            elif found := DATE.fullmatch(text):
                moment = parser.parse(text, dayfirst=day_first and bool(found[2]))
            elif looks_missing(text):
                continue
            else:
                raise ValueError(text)
            parsed[i] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError, re.error):
            where = cells.locate(text, [column])
            raise ValueError(
                f"{where}: cannot read {excerpt(text)} as a date; correct it, or pass date_format="
            ) from None
    if serials and not are_serials:
        warn(
            f"{cells.locate(serials[0], [column])}: {excerpt(serials[0])} stands for a date, and was taken for a "
            f"spreadsheet's count of days; correct it, or pass date_format={SERIAL!r}"
        )
    return parsed[codes]
