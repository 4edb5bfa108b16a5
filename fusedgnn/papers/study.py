"""What a paper found, beside what is found here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from fusedgnn.bench.tables import table


class Verdict(StrEnum):
    CALIBRATED = "calibrated"  # a parameter was fitted to it, so its holding proves nothing
    PREDICTED = "predicted"
    MISSED = "missed"
    UNTESTABLE = "not testable here"


@dataclass(frozen=True)
class Setup:
    folder: Path  # for the plots
    data: Sequence[str] = ()  # the user's graphs, in place of generated ones
    quick: bool = False  # tiny sizes, at which the verdicts mean nothing


@dataclass(frozen=True)
class Finding:
    where: str  # the paper's section, figure or table
    claim: str
    ours: str
    verdict: Verdict
    cause: str = ""  # of a miss, or why it cannot be tested; what was fitted

    @classmethod
    def tested(cls, where: str, claim: str, ours: str, holds: bool, cause_if_missed: str = "not known") -> "Finding":
        if holds:
            return cls(where, claim, ours, Verdict.PREDICTED)
        return cls(where, claim, ours, Verdict.MISSED, cause_if_missed)

    @classmethod
    def calibrated(cls, where: str, claim: str, ours: str, holds: bool, fitted: str) -> "Finding":
        return cls(where, claim, ours, Verdict.CALIBRATED if holds else Verdict.MISSED, f"Fitted: {fitted}")

    @classmethod
    def untestable(cls, where: str, claim: str, reason: str) -> "Finding":
        return cls(where, claim, "", Verdict.UNTESTABLE, reason)


@dataclass(frozen=True)
class Study:
    basis: str  # says which figures are measured, simulated or modelled, and on what
    findings: Sequence[Finding]
    tables: dict[str, str] = field(default_factory=dict)  # Markdown, by caption

    def markdown(self) -> str:
        counts = Counter(finding.verdict for finding in self.findings)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
        rows = [(each.where, each.claim, each.ours, each.verdict, each.cause) for each in self.findings]
        findings = table(("Where", "The paper finds", "Here", "Verdict", "Why"), rows, text_columns=5)
        extras = [f"{caption}:\n\n{body}" for caption, body in self.tables.items()]
        return "\n\n".join([self.basis, f"Of {len(rows)} findings: {tally}.", findings, *extras])
