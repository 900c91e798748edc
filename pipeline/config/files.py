"""Config files: the shipped presets, and YAML as people write it (1e-4 is a number, no key twice)."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError

# Also with every alias written out: a few nested ones stand for billions of values.
MOST_BYTES = 100_000
MOST_VALUES = 5_000
MOST_LEVELS = 32
TAG = "tag:yaml.org,2002:"
IsText = Callable[[str], bool]


class _TooLarge(Exception):
    def __init__(self, excess: str) -> None:
        super().__init__(
            f"{excess}. A config may have {MOST_BYTES:,} bytes and {MOST_VALUES:,} keys and values, {MOST_LEVELS} "
            "levels deep, with its aliases written out."
        )


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, is_text: IsText) -> None:
        super().__init__(text)
        self.is_text = is_text
        self.parsed = 0
        self.values = 0
        self.characters = 0

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > MOST_LEVELS:  # the scanner's time grows with the square of the depth
            raise _TooLarge("is nested too deeply")
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.parsed += 1
        if self.parsed > MOST_VALUES:  # without parsing the rest, which is slow
            raise _TooLarge("has too many values")
        return super().compose_node(parent, index)

    def written_out(self, node: yaml.Node, key: str, parents: tuple[yaml.Node, ...] = ()) -> yaml.Node:
        """A copy without aliases, in which a text setting keeps its spelling: 007, 1.10, no. `key` is dotted."""
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if node in parents:
            raise yaml.MarkedYAMLError(problem="an alias is used inside its own anchor", problem_mark=node.start_mark)
        if len(parents) > MOST_LEVELS:
            raise _TooLarge("is nested too deeply")
        if self.values > MOST_VALUES or self.characters > MOST_BYTES:
            raise _TooLarge("has aliases that make it too large")
        parents = (*parents, node)
        if isinstance(node, yaml.SequenceNode):
            items = [self.written_out(item, key, parents) for item in node.value]
            return yaml.SequenceNode(node.tag, items, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            pairs = [
                tuple(self.written_out(each, _inner_key(key, name), parents) for each in (name, value))
                for name, value in node.value
            ]
            return yaml.MappingNode(node.tag, pairs, node.start_mark)
        is_spelling = node.tag.removeprefix(TAG) in ("int", "float", "bool") and self.is_text(key)
        return yaml.ScalarNode(TAG + "str" if is_spelling else node.tag, node.value, node.start_mark)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError, AttributeError):  # PyYAML trusts a tag, as in !!float abc
            problem = f"the value is no {node.tag.removeprefix(TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 would read 010 as eight and 1:30 as ninety."""
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?[\d_]+", node.value) else str(node.value)

    def construct_fraction(self, node: yaml.ScalarNode) -> float | str:
        """And 1:30.5 as ninety and a half."""
        return str(node.value) if ":" in node.value else self.construct_yaml_float(node)


def _inner_key(key: str, name: yaml.Node) -> str:
    if name.tag == TAG + "merge" or not isinstance(name, yaml.ScalarNode):
        return key
    return f"{key}.{name.value}" if key else name.value


_Loader.add_implicit_resolver(TAG + "float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_constructor(TAG + "int", _Loader.construct_decimal)
_Loader.add_constructor(TAG + "float", _Loader.construct_fraction)
_Loader.add_constructor(TAG + "str", _Loader.construct_text)
_Loader.add_constructor(TAG + "timestamp", _Loader.construct_text)


class _Dumper(yaml.SafeDumper):
    """Quotes text that our loader would take for a number, such as 1e4, or that would leave its line."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text)
        return self.represent_scalar(TAG + "str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def parse_yaml(text: str, place: str, is_text: IsText = lambda _: False, key: str = "") -> Any:
    """`text` is the value of the setting `key`, or a whole config. `is_text` tells the dotted keys that hold text."""
    try:
        loader = _Loader(text, is_text)
        node = loader.get_single_node()
        return node and loader.construct_document(loader.written_out(node, key))
    except _TooLarge as error:
        raise UserError(f"{place} {error}") from None
    except RecursionError:
        raise UserError(f"{place} {_TooLarge('is nested too deeply')}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It holds non-breaking spaces: replace them with plain ones." if "\xa0" in text else ""
        hint += " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{place}: not valid YAML: {str(error).splitlines()[0]}.") from None


def read_config_file(name: str | os.PathLike[str], is_text: IsText = lambda _: False) -> dict[str, Any]:
    path = user_path(name) if user_path(name).is_file() else presets().get(str(name))
    if path is None:
        raise UserError(f"'{name}' is neither a file nor a preset. The presets are: {', '.join(presets())}.")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{path} {_TooLarge('is too large')}")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read ({error}). It must be a YAML file saved as UTF-8.") from None
    tree = parse_yaml(text, str(path), is_text) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, as in 'out: runs/notes'.")
    return tree


def shipped(folder: str) -> Path:
    """configs/ or slurm/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}


def is_preset(source: object) -> bool:
    """Tell whether a config's source names a preset. A file of that name is none."""
    return isinstance(source, str) and source in presets() and not user_path(source).is_file()
