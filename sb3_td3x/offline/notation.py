"""Numbers as spreadsheets write them: with a decimal point or a decimal comma, and perhaps with grouped thousands."""

import math
import re
from collections.abc import Iterable
from typing import Literal

type Mark = Literal[".", ","]

OTHER: dict[Mark, Mark] = {".": ",", ",": "."}
MARK_NAMES = {".": "decimal point", ",": "decimal comma"}
MINUS = "\N{MINUS SIGN}"
SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
TRUTHS = {"true": 1.0, "false": 0.0}
_GRAMMARS = {
    mark: re.compile(
        rf"[-+{MINUS}]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}([{other}{SPACERS}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?(?:[eE][-+{MINUS}]?\d+)?"
    )
    for mark, other in OTHER.items()
}
_PLAIN = {mark: str.maketrans(mark + MINUS, ".-", other + SPACERS) for mark, other in OTHER.items()}
# "12.5 bar" and "<0.1" are meant as values. "Bad", "#DIV/0!", "1.#QNAN" and "[-11059] No Data" stand for none.
_MEANT_AS_VALUE = re.compile(r"[^\w\[#]*\d[^#]*")


class MalformedError(ValueError):
    def __init__(self, cell: str) -> None:
        self.cell = cell


def marks_of(cell: str) -> list[Mark]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(cell.strip())]


def has_mark(cell: str) -> bool:
    return "." in cell or "," in cell


def shown_mark(cells: Iterable[str]) -> Mark | None:
    """The mark of the first number that can be read in only one way, as 0,125 and 1.234,5 can, and 1,234 cannot."""
    for cell in filter(has_mark, cells):
        if len(marks := marks_of(cell)) == 1:
            return marks[0]
        if not marks and _MEANT_AS_VALUE.fullmatch(cell):
            break  # Dates, for example.
    return None


def number(cell: str, mark: Mark) -> float:
    """NaN for an empty cell or a word."""
    if OTHER[mark] not in cell:
        try:
            return float(cell.replace(mark, "."))
        except ValueError:
            pass
    if _GRAMMARS[mark].fullmatch(text := cell.strip()):
        return float(text.translate(_PLAIN[mark]))
    if _MEANT_AS_VALUE.fullmatch(text):
        raise MalformedError(cell)
    return TRUTHS.get(text.lower(), math.nan)
