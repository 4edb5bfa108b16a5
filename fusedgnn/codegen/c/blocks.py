"""A writer of C blocks that names each expression once, as far out as its inputs allow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count


@dataclass(frozen=True)
class Text:
    """A C expression, and the depth of the innermost block whose variables it reads."""

    text: str
    depth: int = 0

    def __str__(self) -> str:
        return self.text


Term = Text | str | int


def fill(pattern: str, *terms: Term) -> Text:
    return Text(pattern.format(*terms), max((term.depth for term in terms if isinstance(term, Text)), default=0))


def plus(*terms: Term) -> Term:
    variable = [term for term in terms if not isinstance(term, int)]
    constant = sum(term for term in terms if isinstance(term, int))
    parts = [*variable, constant] if constant or not variable else variable
    return parts[0] if len(parts) == 1 else fill("(" + " + ".join("{}" for _ in parts) + ")", *parts)


def product(*terms: Term) -> Term:
    constant = 1
    for term in terms:
        constant *= term if isinstance(term, int) else 1
    variable = [term for term in terms if not isinstance(term, int) and constant]
    parts = [*variable, constant] if constant != 1 or not variable else variable
    return parts[0] if len(parts) == 1 else fill(" * ".join("{}" for _ in parts), *parts)


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    names: dict[str, Text] = field(default_factory=dict)


class Code:
    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._numbers = count()

    @property
    def lines(self) -> list[str]:
        return self._blocks[0].lines

    def let(self, ctype: str, hint: str, value: Text) -> Text:
        """A constant for a pure expression. It is hoisted out of the loops that it does not depend on."""
        block = self._blocks[value.depth]
        if value.text not in block.names:
            block.names[value.text] = Text(f"{hint}_{next(self._numbers)}", value.depth)
            separator = "" if ctype.endswith("*") else " "
            block.lines.append(f"{ctype}{separator}{block.names[value.text]} = {value};")
        return block.names[value.text]

    def once(self, statement: Text) -> None:
        """A statement that need not be repeated, placed like a constant."""
        block = self._blocks[statement.depth]
        if statement.text not in block.names:
            block.names[statement.text] = statement
            block.lines.append(statement.text)

    def variable(self, ctype: str, hint: str, value: Term) -> Text:
        """A variable of the current block."""
        name = self.local(f"{hint}_{next(self._numbers)}")
        self.line(f"{ctype} {name} = {value};")
        return name

    def local(self, name: str) -> Text:
        """A name whose value holds only inside the current block."""
        return Text(name, len(self._blocks) - 1)

    def line(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._blocks.append(_Block())
        yield
        body = self._blocks.pop().lines
        self._blocks[-1].lines += [f"{header} {{", *(f"    {line}" for line in body), "}"]

    @contextmanager
    def loop(self, hint: str, start: Term, stop: Term, step: int = 1) -> Iterator[Term]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        name = f"{hint}_{next(self._numbers)}"
        with self.block(f"for (int64_t {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield self.local(name)
