"""Reading YAML that people wrote, without losing what they wrote.

YAML takes an unquoted ``3.10`` for 3.1, ``NO`` for false, ``0420`` for 272 and ``1:30`` for 90.
Here each of them stays text, and the option that gets it decides what it means.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import yaml

from dask_vmprovider.options import parse


class _Loader(yaml.SafeLoader):
    def construct_unquoted(self, node: yaml.ScalarNode) -> Any:
        return parse.unquoted(node.value, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


class _Dumper(yaml.SafeDumper):
    def represent_unquoted(self, value: parse.Unquoted) -> yaml.ScalarNode:
        return self.represent_scalar(self.represent_data(value.typed).tag, str(value))


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_unquoted)
_Dumper.add_representer(parse.Unquoted, _Dumper.represent_unquoted)


def load(data: bytes | str, headings: Collection[str] | None = None) -> Any:
    """The document, or only its parts under these top-level ``headings``.

    Raises ``ValueError`` with the cause. It never quotes the file, which may hold a secret.
    """
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        if headings is not None and isinstance(root, yaml.MappingNode):
            root.value = [pair for pair in root.value if str(pair[0].value) in headings]
        _refuse_repeated_keys(root, set())
        return root and loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"it is not UTF-8 text (at byte {error.position})") from None
    except yaml.MarkedYAMLError as error:
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"it is not valid YAML: {error.problem}{line}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dump(document: Any) -> str:
    """Write what ``load`` read, with its unquoted values as they were."""
    return yaml.dump(document, Dumper=_Dumper)


def _refuse_repeated_keys(node: yaml.Node | None, seen: set[int]) -> None:
    """PyYAML would keep the last, and drop the first without a word."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, lines = [value for _, value in node.value], dict[str, int]()
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise ValueError(f"it has {name!r} twice (lines {lines[name]} and {line})")
            lines[name] = line
    for child in children:
        _refuse_repeated_keys(child, seen)
