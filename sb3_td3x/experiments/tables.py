"""Markdown tables."""

from pytablewriter import MarkdownTableWriter, String


def markdown(title: str, rows: list[dict[str, str]]) -> str:
    """A titled table with the columns of the first row."""
    headers = list(rows[0])
    matrix = [[row.get(header, "") for header in headers] for row in rows]
    writer = MarkdownTableWriter(headers=headers, value_matrix=matrix, type_hints=[String] * len(headers), margin=1)
    return f"### {title}\n\n{writer.dumps()}"
