"""Reads the cells of a CSV file. The names of the wanted columns tell its header from the titles above it."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from bs4.dammit import UnicodeDammit

from sb3_td3x.offline.notation import marks_of

DELIMITERS = "\t;|, "  # In order of preference. The last two also occur inside names.
HEAD = 2**17  # The characters that are searched for the header.
_TIMESTAMP = re.compile(r"\d.*\d:\d\d.*|\d+[-./]\w+[-./]\d+")


class Cells(NamedTuple):
    names: list[str]
    columns: list[list[str]]
    lines: list[int]  # The file's line for each row.
    delimiter: str


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    text: str  # Of the whole file.
    start: int  # The number of lines above the header.


def tidy(name: str) -> str:
    """Without padding, quotes, or the "#" that NumPy puts before a header."""
    return " ".join(name.strip().removeprefix("# ").strip("\"'").split())


def spelling(name: Hashable) -> Hashable:
    """The same for names that read the same, as with a micro sign and with a mu. But t is time, and T is not."""
    if not isinstance(name, str):
        return name
    text = tidy(unicodedata.normalize("NFKC", name))
    return text.casefold() if len(text) > 1 else text


def require_columns(wanted: Collection[Hashable], names: Iterable[Hashable], where: str) -> None:
    present = {spelling(name): name for name in names if name != ""}
    for name in wanted:
        if spelling(name) not in present:
            close = difflib.get_close_matches(str(name), list(map(str, present.values())), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {list(present.values())[:30]}."
            raise ValueError(f"There is no column {name!r} in {where}. {hint}")


def _records(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _possible_headers(text: str) -> Iterator[_Header]:
    """Each of the first lines, split as its own dialect suggests. Decimal commas below it would mislead the sniffer."""
    sniffer, lines = csv.Sniffer(), io.StringIO(text[:HEAD], newline="").readlines()
    sniffer.preferred = list(DELIMITERS)
    for start, line in enumerate(lines):
        try:
            delimiter = sniffer.sniff(re.sub('"[^"]*"|\'', "x", line.strip("\r\n")), DELIMITERS).delimiter
            yield _Header(list(map(tidy, next(_records(lines[start:], delimiter)))), delimiter, text, start)
        except csv.Error:
            continue


def _find_header(text: str, wanted: Collection[Hashable], source: str) -> _Header:
    """The last line above the numbers that has all the names, since a title may list them too."""
    keys, best, most = set(map(spelling, wanted)), None, 0
    for header in _possible_headers(text):
        count = len(keys.intersection(map(spelling, header.names)))
        if count > most or count == len(keys):
            best, most = header, count
        elif most == len(keys) and any(map(marks_of, header.names)):
            break
    if best is None:
        raise ValueError(
            f"No line at the top of {source} names any of the columns {list(wanted)}. It begins with {text[:80]!r}. "
            "If it has no header or is no CSV file, read it with pandas and pass the data frame."
        )
    require_columns(wanted, best.names, f"line {best.start + 1} of {source}")
    return best


def _filled_rows(header: _Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not empty, each with its line."""
    records = _records(islice(io.StringIO(header.text, newline=""), header.start, None), header.delimiter)
    next(records)
    line, width = header.start + records.line_num + 1, len(header.names)
    try:
        for row in records:
            text, following = "".join(row), header.start + records.line_num + 1
            if following > line + 1 and text.count(header.delimiter) >= width - 1:
                raise csv.Error("a quotation mark is not closed")
            if len(row) > width and "".join(row[width:]).strip():
                raise csv.Error(
                    f"it has {len(row)} fields, and the header has {width}. "
                    f"If {header.delimiter!r} also stands inside numbers, save the file with another separator"
                )
            if text.strip():
                yield line, row
            line = following
    except csv.Error as error:
        raise ValueError(f"Line {line} of {source} cannot be read: {error}.") from None


def _grid(header: _Header, source: str) -> tuple[list[str], list[int]]:
    """Those rows end to end, each as wide as the header, and their lines. A last line that was cut off is blanked."""
    width, cells, lines, sizes = len(header.names), list[str](), list[int](), [len(header.names)]
    for line, row in _filled_rows(header, source):
        cells += row if len(row) == width else (row + [""] * width)[:width]
        lines.append(line)
        sizes.append(min(len(row), width))
    unfinished = re.split("[\r\n]", header.text[-HEAD:])[-1]
    if lines and unfinished.strip(DELIMITERS) and sizes[-1] > 1:
        ends_in_value = unfinished.count('"') % 2 or re.search(r"\d[eE][-+]?$", unfinished)
        if sizes[-1] < sizes[-2] or ends_in_value:
            cells[-width:] = [""] * width
    return cells, lines


def _is_value(cell: str) -> bool:
    return bool(marks_of(cell) or _TIMESTAMP.fullmatch(cell.strip()))


def _is_note(row: list[str], places: Iterable[int]) -> bool:
    """Whether a row at the top or the bottom holds units or a remark. "1" is a unit, and all "Bad" is a sample."""
    filled, named = {cell.strip() for cell in row} - {""}, {row[place].strip() for place in places}
    values = set(filter(_is_value, filled))
    return values <= {"1"} and filled != values and (len(named) != 1 or named == {""})


def read(contents: bytes | str, wanted: Collection[Hashable], source: str) -> Cells:
    """:param source: what errors call the file"""
    text = UnicodeDammit(contents, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""  # type: ignore[arg-type]
    header = _find_header(text.removeprefix("\N{BYTE ORDER MARK}").rstrip("\0\x1a"), wanted, source)
    (cells, lines), width = _grid(header, source), len(header.names)
    keys = set(map(spelling, wanted))
    places = [place for place, name in enumerate(header.names) if spelling(name) in keys]

    def is_sample(row: int) -> bool:
        return not _is_note(cells[row * width : (row + 1) * width], places)

    def is_total(row: int) -> bool:
        """Whether it has a word, such as "Sum" or "Mean", where samples have their time."""
        label = cells[row * width].strip()
        return 0 not in places and _is_value(cells[first * width]) and label[:1].isalpha() and not _is_value(label)

    first = next(filter(is_sample, range(len(lines))), len(lines))
    from_the_end = reversed(range(first, len(lines)))
    end = next((row for row in from_the_end if is_sample(row) and not is_total(row)), first - 1) + 1
    columns = [cells[first * width + place : end * width : width] for place in range(width)]
    for place in places:  # Where files were joined, the header is repeated, and counts as a missing sample.
        for name in {header.names[other] for other in places} - {header.names[place]}:
            if name in columns[place] and not marks_of(name):
                line = lines[first + columns[place].index(name)]
                raise ValueError(f"Line {line} of {source} is a second header, with the columns in another order.")
    return Cells(header.names, columns, lines[first:end], header.delimiter)
