"""The one writer of Markdown tables."""

from collections.abc import Iterable, Sequence


def table(titles: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """A Markdown table whose other columns are aligned as numbers."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(titles))]
    lines = [" | ".join(str(cell).replace("|", r"\|") for cell in row) for row in (titles, rule, *rows)]
    return "\n".join(f"| {line} |" for line in lines)
