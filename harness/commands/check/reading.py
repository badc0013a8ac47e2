"""Tells a DeepSpeed config, which is JSON, from an Accelerate one, which is YAML or JSON."""

from __future__ import annotations

import re
from pathlib import Path

from harness.commands.check import accelerate_config
from harness.commands.check.draft import Draft
from harness.errors import ScenarioError
from harness.scenario.cases import is_scenario_file
from harness.scenario.config_file import read_json
from harness.scenario.source import parse_yaml, read_text

_CONTENT = re.compile(r"^[ \t]*([^\s#])", re.MULTILINE)
_ACCELERATES_KEY = re.compile(r"^(distributed_type|deepspeed_config)[ \t]*:", re.MULTILINE)


def read_config(path: Path) -> Draft:
    text = read_text(path)
    first = _CONTENT.search(text)
    may_be_json = first is None or first[1] in "{/"
    is_yaml = not may_be_json and (is_scenario_file(path) or _ACCELERATES_KEY.search(text))
    document = parse_yaml(path, text) if is_yaml else read_json(path)
    if accelerate_config.is_accelerates(document):
        return accelerate_config.translate(document)
    if is_yaml:
        raise ScenarioError(
            f"{path}:1: this is neither an Accelerate config, which has a distributed_type, nor a DeepSpeed config, "
            "which is JSON. A scenario is for `roundtrip run`"
        )
    return Draft(document)
