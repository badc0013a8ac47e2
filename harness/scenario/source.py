"""Reads a YAML file, as people really save and type it, into plain data that remembers its line numbers."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.errors import ScenarioError
from harness.scenario.vocabulary import brief

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000  # after aliases are expanded
MAX_DEPTH = 40

KeyPath = tuple[str | int, ...]

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What a copy from a web page or an old editor leaves behind, unseen.
_INVISIBLE = {0xA0: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, ".inf": float("inf"), ".nan": float("nan")}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass
class Document:
    path: Path
    data: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def line(self, keys: KeyPath) -> int:
        """The line of `keys`, or of the nearest thing around it that the file has."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return self.lines.get(keys, 1)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(raw) > MAX_BYTES:
        raise ScenarioError(f"{path}:1: the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    for attempt in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            return re.sub(r"\r+\n|\r", "\n", raw.decode(attempt).translate(_INVISIBLE))
        except UnicodeDecodeError:
            continue
    raise ScenarioError(f"{path}:1: this is not text in UTF-8, UTF-16 or Windows-1252, or it is cut short")


def read_yaml(path: Path) -> Document:
    return parse_yaml(path, read_text(path))


def parse_yaml(path: Path, text: str) -> Document:
    # YAML allows a tab between and after values, but PyYAML's scanner does not.
    text = re.sub(r"(?m)^( *[^\s].*|[ \t]+(#.*)?)$", lambda line: line[0].replace("\t", " "), text)
    try:
        roots = [node for node in yaml.compose_all(text, Loader=yaml.BaseLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ScenarioError(f"{path}:{line}: a control character (U+{error.character:04X}) is not text") from None
    except (RecursionError, ValueError, OverflowError):
        raise ScenarioError(f"{path}:1: values are nested deeper than {MAX_DEPTH}, or an escape is invalid") from None
    if not roots:
        raise ScenarioError(f"{path}:1: the file is empty; a scenario needs 'optimizer' and 'phases'")
    if len(roots) > 1:
        raise ScenarioError(f"{path}:{_line(roots[1])}: a second YAML document starts here; a file holds one scenario")
    builder = _Builder(path)
    builder.lines[()] = _line(roots[0])
    return Document(path, builder.build(roots[0], ()), builder.lines)


def dump_yaml(data: Any) -> str:
    """Text that `parse_yaml` reads back as `data`. PyYAML alone leaves the string "1e-3" bare."""

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text: str) -> yaml.Node:
            return self.represent_scalar("tag:yaml.org,2002:str", text, None if _plain_scalar(text) == text else '"')

    Dumper.add_representer(str, Dumper.represent_text)
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, default_flow_style=None, width=116)


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> ScenarioError:
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.split("\n")[number - 1 : number])
    cause = ", ".join(filter(None, (error.context, error.problem)))
    if "\t" in line:
        cause = "the line is indented with a tab, whose width is ambiguous; indent with spaces"
    elif "alias" in cause:
        cause += '. A glob that starts with * needs quotes, as in "*.bias"'
    elif error.context_mark and error.context_mark.line + 1 != number:
        cause += f" (it starts on line {error.context_mark.line + 1})"
    return ScenarioError(f"{path}:{number}: invalid YAML: {cause}")


class _Builder:
    """Turns nodes into data by YAML 1.2's rules for numbers, under which 1e-3 is one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[KeyPath, int] = {}
        self.values = 0

    def build(self, node: yaml.Node, keys: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self._error(node, f"with its aliases expanded the file has more than {MAX_VALUES} values, the limit")
        if depth > MAX_DEPTH:
            raise self._error(node, f"values are nested deeper than the limit of {MAX_DEPTH}, or an alias holds itself")
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            raise self._error(node, f"the tag {brief(node.tag)} is not supported; a scenario is plain data")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, keys, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {(*keys, index): _line(item) for index, item in enumerate(node.value)}
            return [self.build(item, (*keys, index), depth + 1) for index, item in enumerate(node.value)]
        return node.value if getattr(node, "style", None) else _plain_scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, keys: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, yaml.Node] = {}
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a word, not a list or a mapping")
            if key.value == "<<":
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise self._error(key, "only mappings can be merged with <<")
                    merged = self.build(parent, keys, depth) | merged
            elif key.value in own:
                raise self._error(key, f"duplicate key {brief(key.value)}; it is also on line {first_lines[key.value]}")
            else:
                own[key.value], first_lines[key.value] = value, _line(key)
        self.lines |= {(*keys, name): line for name, line in first_lines.items()}
        return merged | {name: self.build(value, (*keys, name), depth) for name, value in own.items()}

    def _error(self, node: yaml.Node, cause: str) -> ScenarioError:
        return ScenarioError(f"{self.path}:{_line(node)}: {cause}")


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
