"""What the titles of columns say."""

import re
from collections.abc import Iterable, Sequence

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
_THINGS = re.compile("(?:item|product|sku|article|movie|film|video|song|track|artist|book|game|paper|course|company)s?")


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


def are_among(columns: Sequence[object], row: list[str]) -> bool:
    """Whether `row` is the header that options with titles among their `columns` expect."""
    wanted = [column for column in columns if isinstance(column, str)]
    spellings = {spelling.casefold() for title in row for spelling in (title, _NEO4J_TYPE.sub("", title)) if wanted}
    return bool(wanted) and all(name.casefold() in spellings for name in wanted)


def roles(header: list[str]) -> dict[str, int]:
    """The columns of an edge list whose titles say what they hold. A role that two titles claim stays open."""
    found: dict[str, int] = {}
    for role, words in _ROLES:
        claims = [i for i, title in enumerate(header) if re.fullmatch(words, normal(title))]
        claims = [i for i in claims if NEO4J_TITLE.fullmatch(header[i])] or claims
        claims = [i for i in claims if not normal(header[i]).endswith("ip")] or claims
        found = {role: claims[0]} | found if len(claims) == 1 else found
    return found


def _noun(title: str) -> str:
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower())
    return "".join(word.removesuffix("id") for word in words if not _NO_KIND.fullmatch(word))


def acts_on(first: str, second: str) -> bool:
    return bool(_ACTORS.fullmatch(_noun(first)) and _THINGS.fullmatch(_noun(second)))


def are_two_kinds(*ends: str) -> bool | None:
    """True for user_id and item_id; False for user1 and user2, or caller and callee; None if the titles do not tell."""
    if acts_on(*ends) or acts_on(*ends[::-1]):
        return True
    stems = {re.sub("(?:er|or|ee|ed|ing|s)$", "", _noun(title)) for title in ends}
    is_one_kind = len(stems) == 1 or any(map(_PEERS.match, stems)) or {"source", "target"} <= set(roles([*ends]))
    return False if is_one_kind else None
