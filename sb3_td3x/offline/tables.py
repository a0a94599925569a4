"""A log's columns as numbers, whether they come from a data frame or from a CSV file."""

import os
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_td3x.offline import delimited, notation
from sb3_td3x.offline.delimited import require_columns, spelling
from sb3_td3x.offline.notation import MARK_NAMES, OTHER, Mark

# The mark of a file that is not known to be otherwise. Semicolons are used because the comma is taken.
USUAL_MARKS: dict[str, Mark] = {";": ","}


class Table:
    """Columns by name. Those that hold text are read as numbers when they are asked for.

    :param where: names a row, for errors
    """

    def __init__(self, cells: pd.DataFrame, where: Callable[[int], str], usual_mark: Mark = ".") -> None:
        self._cells, self.where, self._usual_mark = cells, where, usual_mark
        self._marks: dict[int, Mark | None] = {}
        self._values: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def _place(self, name: Hashable) -> int:
        alike = {place: one for place, one in enumerate(self._cells.columns) if spelling(one) == spelling(name)}
        first, *others = [place for place, one in alike.items() if one == name] or alike
        if not all(self._cells.iloc[:, first].equals(self._cells.iloc[:, other]) for other in others):
            raise ValueError(f"{len(others) + 1} columns are named {name!r}, and they differ. Rename all but one.")
        return first

    def _is_text(self, place: int) -> bool:
        return self._cells.dtypes.iloc[place].kind == "O"

    def _texts(self, place: int) -> Sequence[str]:
        return self._cells.iloc[:, place].astype(str).fillna("").tolist()

    def _shown_mark(self, place: int) -> Mark | None:
        if place not in self._marks:
            self._marks[place] = notation.shown_mark(self._texts(place)) if self._is_text(place) else None
        return self._marks[place]

    def _fault(self, place: int, row: int, cause: str) -> ValueError:
        name, cell = self._cells.columns[place], self._texts(place)[row].strip()
        return ValueError(f"Column {name!r} has {cell!r} in {self.where(row)}, {cause}.")

    def _mark(self, place: int) -> Mark:
        """That which the column shows, or else the other columns, or else the usual one."""
        if mark := self._shown_mark(place):
            return mark
        cells = self._texts(place)
        doubtful = next(filter(notation.marks_of, filter(notation.has_mark, cells)), None)
        if doubtful is None:
            return self._usual_mark
        if len(shown := set(filter(None, map(self._shown_mark, range(self._cells.shape[1]))))) == 1:
            return shown.pop()
        unusual = OTHER[self._usual_mark]
        for row, cell in enumerate(cells):
            if unusual in cell and notation.marks_of(cell):
                raise self._fault(
                    place,
                    row,
                    f"which is ambiguous: no other number shows whether {unusual!r} is the decimal mark or separates "
                    "thousands. Read the file with pandas.read_csv(decimal=..., thousands=...) and pass the data frame",
                )
        return self._usual_mark

    def _read(self, place: int) -> np.ndarray:
        if not self._is_text(place):
            if (column := self._cells.iloc[:, place]).dtype.kind not in "biuf":
                raise ValueError(f"Column {column.name!r} must hold real numbers, got {column.dtype}")
            return column.to_numpy(np.float64, na_value=np.nan)
        cells, mark = self._texts(place), self._mark(place)
        try:
            return np.fromiter(map(notation.number, cells, repeat(mark)), np.float64, len(cells))
        except notation.MalformedError as error:
            mixed = f"though it has a {MARK_NAMES[mark]} elsewhere"
            cause = mixed if notation.marks_of(error.cell) else "which is not a number"
            raise self._fault(place, cells.index(error.cell), cause) from None

    def _numbers(self, place: int) -> np.ndarray:
        if place not in self._values:
            self._values[place] = self._read(place)
        return self._values[place]

    def numbers(self, name: Hashable) -> np.ndarray:
        """Float64, with NaN where the sample is missing."""
        values = self._numbers(place := self._place(name))
        if len(values) and not np.isfinite(values).any():
            raise self._fault(place, 0, "and no number in any row")
        return values

    def labels(self, name: Hashable) -> pd.Series:
        """Text stays text, since batch 1.10 is not batch 1.1."""
        if not self._is_text(place := self._place(name)):
            return self._cells.iloc[:, place]
        return pd.Series([cell.strip() or None for cell in self._texts(place)], dtype=object)

    def derive(self, role: str, function: Callable[[pd.DataFrame], Any]) -> Table:
        """A table of one column, ``role``: what the function makes of a frame with numbers wherever there can be."""
        frame, faults = self._cells.copy(), []
        for place in filter(self._is_text, range(frame.shape[1])):
            try:
                values = self._numbers(place)
                frame.isetitem(place, pd.array(self._texts(place), str) if np.isnan(values).all() else values)
            except ValueError as error:
                faults.append(f"{error} So the {role} function was given it as text.")
        copies = [
            is_repeat and self._texts(place) == self._texts(list(frame.columns).index(frame.columns[place]))
            for place, is_repeat in enumerate(frame.columns.duplicated())
        ]
        try:
            result = function(frame.loc[:, np.logical_not(copies)])
        except Exception as error:
            for note in (f"The log's columns are {list(frame.columns)}.", *faults):
                error.add_note(note)
            raise
        if np.shape(result) not in ((len(frame),), (len(frame), 1)):
            raise ValueError(
                f"The {role} function must give one value for each of the {len(frame):,} rows, "
                f"got the shape {np.shape(result)}"
            )
        if isinstance(result, pd.Series | pd.DataFrame) and _is_reordered(result.index, frame.index):
            result = result.reindex(frame.index)
        return Table(pd.DataFrame({role: np.ravel(result)}), self.where)


def _is_reordered(index: pd.Index, original: pd.Index) -> bool:
    """As by sorting or grouping. A new Series has a default index, whose labels mean nothing."""
    return index.is_unique and not index.equals(pd.RangeIndex(len(index))) and bool(index.isin(original).all())


def open_table(source: object, wanted: Collection[Hashable]) -> Table:
    """:param wanted: the names of columns that it must have"""
    if isinstance(source, pd.DataFrame):
        require_columns(wanted, source.columns, "the data frame")
        return Table(source, lambda row: f"row {source.index[row]} of the data frame")
    contents: bytes | str
    if isinstance(source, str | os.PathLike):
        contents, name = Path(source).expanduser().read_bytes(), os.fspath(source)
    elif hasattr(source, "read"):
        contents, name = source.read(), str(getattr(source, "name", "the file"))
    else:
        raise ValueError(f"source must be a CSV file or a pandas DataFrame, got a {type(source).__name__}")
    names, columns, lines, delimiter = delimited.read(contents, wanted, name)
    cells = pd.DataFrame(dict(enumerate(columns)), dtype=object).set_axis(names, axis="columns")
    return Table(cells, lambda row: f"line {lines[row]} of {name}", USUAL_MARKS.get(delimiter, "."))
