"""Dates and times, as seconds since 1970."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
from dateutil import parser

from fusedgnn.data.files import excerpt
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.numbers import looks_missing

SECONDS_PER_DAY = 86_400
# The values of date_format that say what numbers such as 45322 are.
SERIAL, PLAIN_NUMBER = "serial", "number"
DATE = re.compile(
    r"(?i)(?:\d{4}([-/.])\d\d?\1\d\d?|(\d\d?)([-/.])(\d\d?)\3(\d{4}|(?<!\.)\d\d)"
    r"|(?=.*\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))"
    r"(?:\d\d?\.?[- ][a-z]+|[a-z]+\.? \d\d?),?[- ]\d\d(?:\d\d)?)"
    r"(?:,?[ T]\d\d?:.*)?"
)
_SHORT_YEAR = re.compile(r"(?i)(?:\d\d?\.?[- ][a-z]+|[a-z]+\.? \d\d?),?[- ]\d\d(?!\d)")  # As in 5-Feb-68.
# A spreadsheet counts days from 30 December 1899. These are the years 1927 to 2099.
SERIAL_DATE = re.compile(r"(?:[1-6][0-9]{4}|7[0-2][0-9]{3})(?:[.,][0-9]+)?")
_SERIAL_OF_1970 = 25_569
# Dates written as 20240131, and Unix times from 1973 to 2096 in seconds or their thousandths, millionths or billionths.
_TIMES = [(1.9e7, 2.1e7), *((1e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9))]
# Hours from UTC. CST, IST and BST are each the name of several zones.
_ZONES = dict(UTC=0, GMT=0, Z=0, EST=-5, EDT=-4, CDT=-5, MST=-7, MDT=-6, PST=-8, PDT=-7, CET=1, CEST=2, JST=9)  # noqa: C408
_ZONE_NAME = re.compile(r"(?i)(?<=[\d\s])(?![ap]m\b)([a-z]{1,5})(?:([-+]\d\d?)(?::?(\d\d))?)?$")


def look_like_times(values: np.ndarray) -> bool:
    return len(values) > 0 and any(low <= values.min() <= values.max() < high for low, high in _TIMES)


def _pattern(date_format: str | None) -> str | None:
    return None if date_format in (None, SERIAL, PLAIN_NUMBER) else str(date_format).replace("%Z", "").strip()


def _moment(text: str, date_format: str | None, day_first: bool = False) -> datetime:
    """A zone's name is read here, since the parsers ignore most names, and take UTC+2 for two hours behind."""
    zone, pattern = None, _pattern(date_format)
    if ("%Z" in str(date_format) if pattern else ":" in text) and (named := _ZONE_NAME.search(text)):
        minutes = int(named[3] or 0) * (-1 if "-" in named[0] else 1)
        zone = timezone(timedelta(hours=_ZONES[named[1].upper()] + int(named[2] or 0), minutes=minutes))
        text = text[: named.start()].strip()
    if not pattern and (not DATE.fullmatch(text) or re.search(r"(?i):.*(?![ap]m\b)(?<![a-z])[a-z]", text)):
        raise ValueError(text)
    moment = datetime.strptime(text, pattern) if pattern else parser.parse(text, dayfirst=day_first)
    return moment.replace(tzinfo=moment.tzinfo or zone)


def is_date(text: str, date_format: str | None = None) -> bool:
    with suppress(ValueError, KeyError, OverflowError, re.error):
        return bool(DATE.fullmatch(text) or (_pattern(date_format) and _moment(text, date_format)))
    return False


def are_serials(cells: Cells, column: int, date_format: str | None) -> bool:
    """Whether the column's numbers are a spreadsheet's dates. If they could be, `date_format` has to tell."""
    first = cells.columns[column][:200].drop_null().cast(pa.string()).to_pylist()
    if date_format == PLAIN_NUMBER or not all(SERIAL_DATE.fullmatch(text) or looks_missing(text) for text in first):
        return False
    texts = [text for text in cells.distinct(column)[1] if not looks_missing(text)]
    if (could_be := bool(texts) and all(map(SERIAL_DATE.fullmatch, texts))) and date_format != SERIAL:
        fix = f"pass date_format={SERIAL!r} if it is, or else date_format={PLAIN_NUMBER!r}"
        raise cells.error(texts[0], [column], f"{texts[0]} may be a spreadsheet's date; {fix}")
    return could_be


def seconds(cells: Cells, column: int, date_format: str | None) -> np.ndarray:
    """With NaN for the missing. A column that names no zone is taken for UTC."""
    for zone in () if _pattern(date_format) else (None, "UTC"):  # Dates with a type, and ISO 8601.
        with suppress(pa.ArrowException):
            if not pa.types.is_integer((dates := cells.columns[column]).type):
                return dates.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).to_numpy() / 1e6
    codes, texts = cells.distinct(column)
    # In 01/02/2024 only other rows can show which is the day. Where dots stand between, it comes first.
    short = {text: found for text in texts if (found := DATE.fullmatch(text)) and found[2]}
    day_first = any(int(found[2]) > 12 or found[3] == "." for found in short.values())
    is_settled = day_first != any(int(found[4]) > 12 for found in short.values())
    for text, found in () if _pattern(date_format) else short.items():
        if len(found[5]) == 2 or not (is_settled or int(found[2]) == int(found[4])):
            fix = "pass date_format=, such as '%d/%m/%Y' or '%m/%d/%Y'"
            raise cells.error(text, [column], f"the order of day, month and year in {excerpt(text)} is unclear; {fix}")
    parsed, examples = np.full(len(texts), np.nan), {}
    for i, text in enumerate(texts):
        try:
            if date_format == SERIAL and SERIAL_DATE.fullmatch(text):
                parsed[i] = round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * SECONDS_PER_DAY)
            elif not looks_missing(text):
                moment = _moment(text, date_format, day_first and text in short)
                parsed[i] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
                examples[bool(moment.tzinfo)] = text
        except KeyError:
            problem = "has an unknown or ambiguous time zone; write its offset, such as -06:00"
            raise cells.error(text, [column], f"{excerpt(text)} {problem}, or spell it out in date_format=") from None
        except (ValueError, OverflowError, re.error):
            fix = f"correct it, or pass date_format={repr(SERIAL) if SERIAL_DATE.fullmatch(text) else ''}"
            raise cells.error(text, [column], f"cannot read {excerpt(text)} as a date; {fix}") from None
    for text in (texts[i] for i in np.flatnonzero(parsed > time.time()) if not _pattern(date_format)):
        if _SHORT_YEAR.match(text):
            problem = "may be of this century or the last; write the years in full, or pass date_format="
            raise cells.error(text, [column], f"{excerpt(text)} {problem}")
    if len(examples) == 2:
        problem = f"{excerpt(examples[False])} has no time zone, and {excerpt(examples[True])} has; give each one"
        raise cells.error(examples[False], [column], problem)
    return parsed[codes]
