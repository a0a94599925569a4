"""Reads YAML within limits, since a few lines of aliases can stand for billions of values."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from sb3_td3x.experiments.study.errors import StudyError

MOST_BYTES = 200_000
MOST_LEVELS = 32
MOST_EXPANDED = 2_000_000  # Characters of keys and values, with every alias written out.


class _Extent(NamedTuple):
    characters: int
    levels: int


def _refuse(node: Node, fault: str) -> NoReturn:
    raise StudyError(f"line {node.start_mark.line + 1}: {fault}")


def _measure(node: Node, known: dict[Node, _Extent | None]) -> _Extent:
    """The node's extent with its aliases written out. ``known`` collects all nodes, and holds None for open ones."""
    if node in known:
        return known[node] or _refuse(node, "an alias stands inside the value that it names")
    known[node] = None
    extent = _Extent(len(node.value) + 1, 1)
    if not isinstance(node, ScalarNode):
        children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
        inner = [_measure(child, known) for child in children]
        extent = _Extent(1 + sum(one.characters for one in inner), 1 + max((one.levels for one in inner), default=0))
    if extent.levels > MOST_LEVELS:
        _refuse(node, f"with its aliases written out, this is nested more than {MOST_LEVELS} levels deep")
    if extent.characters > MOST_EXPANDED:
        _refuse(node, f"with its aliases written out, this has more than {MOST_EXPANDED:,} characters")
    known[node] = extent
    return extent


def _check_keys(mapping: MappingNode, yaml: YAML) -> None:
    """ruamel.yaml finds no duplicates beside a ``<<``, and does not explain that 1, 1.0 and true are one key."""
    seen: dict[Any, Node] = {}
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
            value = yaml.constructor.construct_object(key)
            if first := seen.get(value):
                advice = "" if first.value == key.value else ". Put names in quotes to keep them apart"
                _refuse(
                    key, f"duplicate key: {key.value} equals {first.value} on line {first.start_mark.line + 1}{advice}"
                )
            seen[value] = key


def load(path: Path) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MOST_LEVELS
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise StudyError(f"a study file may have at most {MOST_BYTES:,} bytes")
        if (root := yaml.compose(content)) is None:
            return None
        nodes: dict[Node, _Extent | None] = {}
        _measure(root, nodes)
        for node in nodes:
            if isinstance(node, MappingNode):
                _check_keys(node, yaml)
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        raise StudyError(
            f"line {error.problem_mark.line + 1}: this is nested more than {MOST_LEVELS} levels deep"
        ) from None
    except (
        OSError,
        YAMLError,
        ValueError,
        TypeError,
        KeyError,
    ) as error:  # The last three, for the like of 2020-13-01.
        raise StudyError(str(error)) from error
