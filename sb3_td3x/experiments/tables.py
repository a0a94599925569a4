"""Markdown tables."""

from pytablewriter import MarkdownTableWriter, String


def table(rows: list[dict[str, str]]) -> str:
    """It has the columns of the first row."""
    headers = list(rows[0])
    matrix = [[row.get(header, "") for header in headers] for row in rows]
    writer = MarkdownTableWriter(headers=headers, value_matrix=matrix, type_hints=[String] * len(headers), margin=1)
    return writer.dumps()


def markdown(title: str, rows: list[dict[str, str]]) -> str:
    return f"### {title}\n\n{table(rows)}"
