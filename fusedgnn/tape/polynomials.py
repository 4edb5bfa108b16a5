"""Polynomials in expressions, with known coefficients. Zeros drop out, and equal monomials merge."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import add

from fusedgnn.program.expr import Expr, const, const_value

#: The coefficient of each monomial, which is a sorted tuple of variables' numbers.
Terms = dict[tuple[int, ...], float]
_CANCELLED = 4  # units in the last place


class Polynomials:
    """Only what has met a constant is multiplied out. Any other sum is a variable, so `(a - b)^2` keeps its digits."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon
        self._numbers: dict[Expr, int] = {}
        self._variables: list[Expr] = []

    def sum(self, parts: Iterable[Expr | Terms]) -> Expr | Terms:
        parts = list(parts)
        if parts and all(type(part) is Expr for part in parts):
            return reduce(add, parts)
        total: Terms = {}
        for part in parts:
            for monomial, number in self._terms(part).items():
                total[monomial] = total.get(monomial, 0.0) + number
                if abs(total[monomial]) <= _CANCELLED * self.epsilon * abs(number):
                    del total[monomial]
        return total

    def product(self, first: Expr | Terms, second: Expr | Terms) -> Expr | Terms:
        if isinstance(first, Expr) and isinstance(second, Expr):
            return first * second
        short, long = sorted(map(self._terms, (first, second)), key=len)
        short = self._terms(self.nested(short)) if len(short) > 1 else short
        return {tuple(sorted(a + b)): x * y for a, x in short.items() for b, y in long.items()}

    def _terms(self, value: Expr | Terms) -> Terms:
        if not isinstance(value, Expr):
            return value
        if value.op == "const":
            return {(): const_value(value)} if const_value(value) else {}
        if value.op == "mul" and all(arg.op != "mul" or arg.args[0] is not arg.args[1] for arg in value.args):
            return self.product(*map(self._terms, value.args))  # type: ignore[return-value]
        if value not in self._numbers:
            self._numbers[value] = len(self._variables)
            self._variables.append(value)
        return {(self._numbers[value],): 1.0}

    def nested(self, terms: Expr | Terms) -> Expr:
        """By Horner's rule. Variables with fewer axes come innermost, where they cost one step for all lanes."""
        if isinstance(terms, Expr):
            return terms
        parts, terms = [const(terms[()])] if () in terms else [], {m: x for m, x in terms.items() if m}
        while terms:
            counts = Counter(number for monomial in terms for number in set(monomial))
            best = max(counts, key=lambda number: (len(self._variables[number].axes), counts[number], -number))
            inner = {_without(monomial, best): terms.pop(monomial) for monomial in list(terms) if best in monomial}
            parts.append(self._variables[best] * self.nested(inner))
        return reduce(add, parts) if parts else const(0)


def _without(monomial: tuple[int, ...], number: int) -> tuple[int, ...]:
    at = monomial.index(number)
    return monomial[:at] + monomial[at + 1 :]
