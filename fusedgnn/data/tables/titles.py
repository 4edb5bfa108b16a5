"""What the titles of columns say, and finding the columns that options name."""

import re
from collections.abc import Iterable, Sequence

from fusedgnn.data.files import excerpt

NEO4J_TITLE = re.compile(r"(?i)(.*):(start_id|end_id|id|label|type|ignore)(\(.*\))?")
KEY_TITLE = re.compile(r".+(?:[_ ](?i:id)|[a-z]I[dD])")  # As in user_id or userId.
LABEL_TITLE = re.compile(r"(?:node)?(?:labels?|class|classes|category|target|y)")
_NEO4J_TYPE = re.compile(r"(?i):(?:int|long|short|byte|float|double|boolean|string|date|datetime)$")
_OF_NODE = "(?:node|vertex)?(?:id|name|index|ip)?"
# For each role, in order of precedence.
_ROLES = (
    ("source", rf"(?:source|src|from|start|origin){_OF_NODE}|u|(?:node|id)[1a]"),
    ("target", rf"(?:target|dst|dest|destination|to|end){_OF_NODE}|v|(?:node|id)[2b]"),
    ("source", f"sender{_OF_NODE}"),
    ("target", f"(?:receiver|recipient){_OF_NODE}"),
    *(("weight", words) for words in ("(?:edge)?(?:weights?|w)", "(?:edge)?value")),
    ("quantity", "amount|rating|count"),
    ("time", "timestamp|datetime|date|time"),
)
# Words that tell which end a column is, or that it holds ids, but not of what.
_NO_KIND = re.compile(
    ".|id|name|node|vertex|index|ip|no|nr|key|code|col|column|source|src|from|start|orig|origin|target|dst|dest"
    "|destination|to|end|sender|receiver|recipient|parent|child|head|tail|left|right|first|second|von|nach|whom?"
)
_PEERS = re.compile("friend|follow|neighbo")
_ACTORS = re.compile("(?:user|customer|client|buyer|visitor|member|reviewer|author|actor|student|employee|patient)s?")
_THINGS = re.compile(
    "(?:item|product|sku|article|movie|film|video|song|track|artist|book|game|paper|course|business|company|drug)s?"
)


def listing(titles: Iterable[str]) -> str:
    titles = list(titles)
    return ", ".join(titles[:8]) + (f" and {len(titles) - 8:,} more" if len(titles) > 8 else "")


def normal(title: str) -> str:
    """Only its letters and digits; of Neo4j's "name:ID(Person)" the keyword, and of "weight:float" the name."""
    keyword = NEO4J_TITLE.fullmatch(title)
    return re.sub(r"[\W_]", "", (keyword[2] if keyword else _NEO4J_TYPE.sub("", title)).lower())


def is_untitled(title: str) -> bool:
    """pandas gives an untitled column this name when it reads a file, and keeps it when it writes one."""
    return re.fullmatch(r"(?i)|unnamed: [0-9.]+", title) is not None


def is_titled(title: str, name: str) -> bool:
    return name.casefold() in (title.casefold(), _NEO4J_TYPE.sub("", title).casefold())


def are_among(columns: Sequence[object], row: list[str]) -> bool:
    """Whether `row` is the header that options with titles among their `columns` expect."""
    wanted = [column for column in columns if isinstance(column, str)]
    return bool(wanted) and all(any(is_titled(title, name) for title in row) for name in wanted)


def find(option: str, columns: Sequence[int | str], header: list[str] | None, width: int, where: object) -> list[int]:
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


def roles(header: list[str]) -> dict[str, int]:
    """The columns of an edge list whose titles say what they hold. A role that two titles claim stays open."""
    found: dict[str, int] = {}
    for role, words in _ROLES:
        claims = [i for i, title in enumerate(header) if re.fullmatch(words, normal(title))]
        claims = [i for i in claims if NEO4J_TITLE.fullmatch(header[i])] or claims
        claims = [i for i in claims if not normal(header[i]).endswith("ip")] or claims
        found = {role: claims[0]} | found if len(claims) == 1 else found
    return found


def are_two_kinds(*ends: str) -> bool | None:
    """True for user_id and item_id; False for user1 and user2, or caller and callee; None if the titles do not tell."""
    words = (re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower()) for title in ends)
    first, second = nouns = ["".join(w.removesuffix("id") for w in each if not _NO_KIND.fullmatch(w)) for each in words]
    is_one_stem = len({re.sub("(?:er|or|ee|ed|ing|s)$", "", noun) for noun in nouns}) == 1
    if any(_ACTORS.fullmatch(a) and _THINGS.fullmatch(b) for a, b in ((first, second), (second, first))):
        return True
    return (
        False if is_one_stem or any(map(_PEERS.match, nouns)) or {"source", "target"} <= set(roles([*ends])) else None
    )
