"""Copies each generated table into the pages that show it, since GitHub includes no file in another.

A page marks the place with the lines ``<!-- results/name.md -->`` and ``<!-- end -->``. ``make tables`` runs this.
"""

import re
from pathlib import Path

DOCS = Path(__file__).parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
PLACE = re.compile(r"^(<!-- (results/\S+\.md) -->)$.*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def refreshed(text: str) -> str:
    def fill(place: re.Match[str]) -> str:
        start, name, end = place.groups()
        return f"{start}\n\n{(DOCS / name).read_text(encoding='utf-8').strip()}\n\n{end}"

    return PLACE.sub(fill, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
