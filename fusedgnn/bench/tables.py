"""The one writer of Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence


def table(titles: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1, padded: bool = False) -> str:
    """A table whose other columns are aligned as numbers. A `padded` one also lines up in a terminal."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(titles))]
    lines = [[str(cell).replace("|", r"\|") for cell in row] for row in (titles, rule, *rows)]
    if padded:
        for column in range(len(titles)):
            width, pad = max(len(line[column]) for line in lines), str.ljust if column < text_columns else str.rjust
            for line in lines:
                line[column] = pad(line[column], width, "-" if line is lines[1] else " ")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table_of(rows: Sequence[Mapping[str, object]], text_columns: int = 1, padded: bool = False) -> str:
    """From each row's cells by title. The fullest row orders the columns, and a missing cell is empty."""
    titles = list(dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row))
    return table(titles, ([row.get(title, "") for title in titles] for row in rows), text_columns, padded)
