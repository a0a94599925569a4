"""Format 2: one JSON member that describes every field, beside plain arrays."""

import functools
import json
import zipfile
from functools import partial
from typing import IO, Any

from stable_baselines3.common.utils import get_system_info

from sb3_td3x.persistence.archive import INDEX, Archive, FileError, write_array
from sb3_td3x.persistence.contents import Contents, Fields, Kind
from sb3_td3x.persistence.decoding import Decoder
from sb3_td3x.persistence.encoding import Encoder

FORMAT, FORMAT_KEY = 2, "sb3_td3x_format"


@functools.cache
def _system_info() -> str:
    return get_system_info(print_info=False)[1]


def write(file: IO[bytes], kind: Kind, fields: dict[str, Any], attributes: dict[str, Any]) -> None:
    encoder, buffer = Encoder(), fields.get("replay_buffer")
    index: dict[str, Any] = {FORMAT_KEY: FORMAT, "kind": kind, "system_info": _system_info(), "fields": {}}
    index["transitions"] = 0 if buffer is None else int(buffer.size() * buffer.n_envs)
    index["attributes"] = {name: encoder.field(name, value) for name, value in attributes.items()}
    for name, value in fields.items():
        encoder.filled_rows = buffer.size() if buffer is not None and value is buffer else None
        index["fields"][name] = encoder.field(name, value)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(INDEX, json.dumps(index, allow_nan=False, separators=(",", ":")))
        for member, array in encoder.arrays.items():
            write_array(archive, member, array)
        for member, pickled in encoder.pickles.items():
            archive.writestr(member, pickled)


def read(archive: Archive, index: dict[str, Any], decoder: Decoder) -> Contents:
    if index[FORMAT_KEY] > FORMAT:
        found = index[FORMAT_KEY]
        raise FileError(f"{archive.name} has the newer format {found}, and this is {FORMAT}. Upgrade sb3-td3x.")

    def lazily(nodes: dict[str, Any]) -> Fields:
        return {name: partial(decoder.field, name, node) for name, node in nodes.items()}

    fields, attributes = lazily(index["fields"]), lazily(index["attributes"])
    return Contents(index["kind"], fields, attributes, int(index["transitions"]), str(index["system_info"]))
