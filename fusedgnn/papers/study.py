"""What a paper found, beside what is found here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from fusedgnn.bench.tables import table


class Verdict(StrEnum):
    PREDICTED = "predicted"  # it could have come out otherwise, and rests on no fitted number
    MISSED = "missed"
    CALIBRATED = "calibrated"  # it rests on a fitted number, so its holding proves nothing
    MISFIT = "missed, though fitted"
    BY_CONSTRUCTION = "by construction"  # the code or algebra leaves no other outcome
    UNTESTABLE = "not testable here"


@dataclass(frozen=True)
class Setup:
    folder: Path  # for the plots
    data: Sequence[str] = ()  # the user's graphs, in place of generated ones
    quick: bool = False  # tiny sizes, at which the verdicts mean nothing


class Fitted(NamedTuple):
    """A number that was chosen so that one of the paper's figures comes out."""

    name: str
    value: str
    on: str  # that figure


@dataclass(frozen=True)
class Finding:
    where: str  # the paper's section, figure or table
    claim: str
    ours: str
    verdict: Verdict
    cause: str = ""  # of a miss; what was fitted; why it must hold, or cannot be tested
    rule: str = ""  # the tolerance: what `ours` has to be for the claim to hold

    @classmethod
    def tested(
        cls, where: str, claim: str, ours: str, holds: bool, cause_if_missed: str = "Not known.", *, rule: str = ""
    ) -> "Finding":
        if holds:
            return cls(where, claim, ours, Verdict.PREDICTED, rule=rule)
        return cls(where, claim, ours, Verdict.MISSED, cause_if_missed, rule)

    @classmethod
    def calibrated(cls, where: str, claim: str, ours: str, holds: bool, fitted: str, *, rule: str = "") -> "Finding":
        """`fitted` names the study's fitted numbers that the outcome rests on."""
        return cls(where, claim, ours, Verdict.CALIBRATED if holds else Verdict.MISFIT, f"Rests on {fitted}", rule)

    @classmethod
    def by_construction(cls, where: str, claim: str, ours: str, reason: str) -> "Finding":
        return cls(where, claim, ours, Verdict.BY_CONSTRUCTION, reason)

    @classmethod
    def untestable(cls, where: str, claim: str, reason: str) -> "Finding":
        return cls(where, claim, "", Verdict.UNTESTABLE, reason)


@dataclass(frozen=True)
class Study:
    basis: str  # says which figures are measured, simulated or modelled, and on what
    findings: Sequence[Finding]
    tables: dict[str, str] = field(default_factory=dict)  # Markdown, by caption
    fitted: Sequence[Fitted] = ()

    def tally(self) -> str:
        counts = Counter(finding.verdict for finding in self.findings)
        predicted, missed = counts.pop(Verdict.PREDICTED, 0), counts.pop(Verdict.MISSED, 0)
        score = f"**Predicted: {predicted} of {predicted + missed}** testable, unfitted findings."
        others = "; ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        return f"{score} Not counted: {others}." if others else score

    def markdown(self) -> str:
        rows = [(each.where, each.claim, each.rule, each.ours, each.verdict, each.cause) for each in self.findings]
        findings = table(("Where", "The paper finds", "Holds if", "Here", "Verdict", "Why"), rows, text_columns=6)
        fitted = table(("Fitted number", "Value", "Fitted on"), self.fitted, text_columns=3) if self.fitted else ""
        extras = [f"{caption}:\n\n{body}" for caption, body in self.tables.items()]
        return "\n\n".join([self.basis, self.tally(), fitted or "No number is fitted.", findings, *extras])
