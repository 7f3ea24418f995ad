"""Reading users' YAML and JSON, safely."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from jaxtrain._base import InputError
from jaxtrain._text._text_files import read_text

MOST_VALUES = 1_000_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "bool": "true|True|TRUE|false|False|FALSE|yes|Yes|no|No",
    "null": "~|null|Null|NULL|",
    "int": r"[-+]?(0|[1-9][\d_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and leaves `010`, `12:30`, `NO`, `on` and dates as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"({form})$")) for kind, form in _SCALARS.items()]
    }


def read_yaml(path: Path, *, as_text: bool = False, encoding: str | None = None) -> Any:
    """Return the content of a YAML or JSON file. A key that is given twice is an error."""
    text = read_text(path, encoding)
    try:
        if path.suffix.lower() == ".json" and text.lstrip().startswith(("{", "[")):
            return json.loads(text, object_pairs_hook=_without_repeats)
        loader = (yaml.BaseLoader if as_text else _Loader)(text)
        if (node := loader.get_single_node()) is None:
            return None
        _check(node)
        return loader.construct_document(node)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).replace('in "<unicode string>", ', "")
        raise InputError(f"{path} is not valid YAML or JSON: {problem}") from None


def parse_setting(text: str) -> Any:
    """Return the value of a `KEY=VALUE` on the command line. Commas make a list."""
    for parse in (int, float):  # YAML takes 1e-3 for text.
        with contextlib.suppress(ValueError):
            return parse(text)
    try:
        return yaml.safe_load(f"[{text}]" if "," in text and text[0] not in "[{" else text)
    except yaml.YAMLError:
        return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice. Remove one.")
    return mapping


def _check(root: yaml.Node) -> None:
    waiting = [root]
    for _ in range(MOST_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if (name := str(key.value)) in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"line {line} gives the key {name!r} again. Remove one.")
                seen.add(name)
                waiting.append(value)
    raise ValueError(f"with its aliases written out, it has over {MOST_VALUES:,} values.")
