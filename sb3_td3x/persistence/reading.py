"""Opens a file of any format, and reads the fields that the caller has not passed again."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sb3_td3x.persistence import format1, format2
from sb3_td3x.persistence.archive import INDEX, Archive, FileError
from sb3_td3x.persistence.classes import UntrustedError
from sb3_td3x.persistence.contents import Contents
from sb3_td3x.persistence.decoding import Decoder, UnrunnableError
from sb3_td3x.persistence.files import PathOrFile, to_read
from sb3_td3x.settings import KINDS

PICKLE_START = b"\x80"
CHECKPOINT_ONLY = ("replay_buffer", "global_generators")
ORDER = {"policy_class": -1, "replay_buffer": 1}  # The first tells another algorithm's file. The last is slow to read.


def _classes_in(value: object) -> Iterator[type]:
    if isinstance(value, type):
        yield value
    for item in value.values() if isinstance(value, dict) else ():
        yield from _classes_in(item)


def _contents(file: IO[bytes], name: str, trust: bool, given: list[type]) -> Contents:
    start, beginning = file.tell(), file.read(2)
    file.seek(start)
    if beginning[:1] == PICKLE_START:
        return format1.read_buffer(file, name, Decoder(None, trust, given))
    archive = Archive(file, name)
    index = json.loads(archive.read(INDEX))
    return (format2 if format2.FORMAT_KEY in index else format1).read(archive, index, Decoder(archive, trust, given))


@contextmanager
def blaming(name: str, fault: str = "is corrupt", spare: type[Exception] = FileError) -> Iterator[None]:
    """Whatever a file's contents make go wrong is a ValueError that names the file."""
    try:
        yield
    except spare:
        raise
    except Exception as error:
        raise FileError(f"{name} {fault}: {type(error).__name__}: {error!s:.2000}") from error


@dataclass
class SavedModel:
    fields: dict[str, Any]
    attributes: dict[str, Any]


@dataclass
class OpenFile:
    name: str
    path: Path | None
    contents: Contents

    def _read(self, field: str, read: Callable[[], Any]) -> Any:
        again = f"Pass it again, as in load(path, {field}=...)"
        if field == "replay_buffer":
            again = "If its class is your own, give that to the model as replay_buffer_class"
        elif field == "model_class":
            again = "Call load() on that class, or pass model_class=TD3X to do without it"
        with blaming(self.name, f"is corrupt, in {field}"):
            try:
                return read()
            except UntrustedError as error:
                way_out = f"{again}, or pass trust=True if you trust the file."
                raise FileError(f"In {self.name}, {field} is {error}. {way_out}") from None
            except UnrunnableError as error:
                raise FileError(f"In {self.name}, {field} is {error}. {again}.") from None

    def field(self, field: str) -> Any:
        if field not in self.contents.fields:
            raise FileError(f"{self.name} holds a {self.contents.kind!s:.20}, which has no {field}.")
        return self._read(field, self.contents.fields[field])

    def _policy_kwargs(self, given: dict[str, Any]) -> dict[str, Any]:
        """The weights suit only the saved ones. So these may stand in for what cannot be read, and change nothing."""
        try:
            saved = self.field("policy_kwargs")
        except FileError:
            return given
        if any(key not in saved or saved[key] != value for key, value in given.items()):
            raise ValueError(f"policy_kwargs cannot be changed: {self.name} has {saved}, and {given} was passed.")
        return saved

    def model(self, replacements: Mapping[str, Any], changes: Mapping[str, Any], whole_run: bool) -> SavedModel:
        """
        :param replacements: for fields that the file has, as SB3's ``custom_objects``
        :param changes: for any field or attribute
        """
        fields, attributes = dict(self.contents.fields), dict(self.contents.attributes)
        if self.contents.kind == "buffer" or (whole_run and self.contents.kind != "checkpoint"):
            opener = "load_replay_buffer()" if self.contents.kind == "buffer" else "load()"
            raise FileError(f"{self.name} is no {'checkpoint' if whole_run else 'model'}. Open it with {opener}.")
        saved = SavedModel({}, {})
        for name, value in {**replacements, **changes}.items():
            field = "policy_class" if name == "policy" else name.lstrip("_")
            if name not in attributes and (field in fields or field in KINDS or field == "model_class"):
                saved.fields[field] = value
            elif name in attributes or name in changes:
                saved.attributes[name] = value
                if name not in attributes and not name.startswith("_"):
                    warnings.warn(f"{name} is no setting of the model. It was set as an attribute.", stacklevel=4)
        if isinstance(changes.get("policy_kwargs"), dict) and "policy_kwargs" in fields:
            saved.fields["policy_kwargs"] = self._policy_kwargs(changes["policy_kwargs"])
        for field in sorted(fields.keys() - saved.fields.keys(), key=lambda field: (ORDER.get(field, 0), field)):
            if whole_run or field not in CHECKPOINT_ONLY:
                saved.fields[field] = self.field(field)
        saved.attributes |= {name: self._read(name, attributes[name]) for name in attributes.keys() - saved.attributes}
        return saved

    def model_class[T](self, asked: type[T]) -> type[T]:
        """The class that saved the model, if ``load`` was called on one of its bases, and otherwise the one asked."""
        try:
            saved = self.field("model_class") if "model_class" in self.contents.fields else asked
        except FileError:
            if asked.__module__.startswith("sb3_td3x."):  # It would do without whatever the subclass changes.
                raise
            saved = None
        if isinstance(saved, type) and issubclass(saved, asked):
            return saved
        if not (isinstance(saved, type) and issubclass(asked, saved)):
            warnings.warn(f"{self.name} was saved by another class, and is loaded as {asked.__name__}.", stacklevel=4)
        return asked


@contextmanager
def opened(path: PathOrFile, suffix: str, trust: bool = False, given: object = None) -> Iterator[OpenFile]:
    """:param given: the values that the caller has passed again, in whose dicts there may be classes"""
    with ExitStack() as stack:
        found = to_read(path, suffix) if isinstance(path, str | os.PathLike) else None
        file: Any = path if found is None else stack.enter_context(found.open("rb"))
        name = "The file" if found is None else str(found)
        with blaming(name):
            contents = _contents(
                file if file.seekable() else io.BytesIO(file.read()), name, trust, [*_classes_in(given)]
            )
        yield OpenFile(name, found and found.resolve(), contents)
