"""A JSON Schema of scenario files, for editors. `python -m harness.scenario.json_schema` prints it.

pydantic describes a scenario once it is loaded. A file may be looser, and this adds what it may do.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from harness.scenario import vocabulary
from harness.scenario.models import MODELS
from harness.scenario.schema import Scenario

Schema = dict[str, Any]

_IMPORT_PATH = {"type": "string", "pattern": r"^[\w.-]+:[\w.]+$"}


def json_schema() -> Schema:
    root = json.loads(json.dumps(Scenario.model_json_schema()), object_hook=_in_one_spelling)
    sections, keys = root["$defs"], root["properties"]
    for section in (root, *sections.values()):
        # A matrix, or a raw config, may supply any key.
        section.pop("required", None)
        for key in section["properties"].values():
            key.pop("title", None)
            _respell(key)
    phase, expectation = sections["Phase"]["properties"], sections["Expectation"]["properties"]
    for holder in (keys, phase):
        holder["deepspeed"]["type"] = ["object", "string"]
    for text in (keys["name"], keys["description"]):
        text["type"] = ["string", "number"]
    _replace(keys["model"], [_any_case(MODELS), *({"$ref": f"#/$defs/{model.__name__}"} for model in MODELS.values())])
    _replace(
        keys["fixes"], _one_or_many(_any_case(["all", "none", *vocabulary.FIXES]), {"pattern": ",", "type": "string"})
    )
    _replace(expectation["check"], _one_or_many(_any_case(vocabulary.CHECKS)))
    _replace(keys["checks"], _one_or_many(_any_case(["all", *vocabulary.CHECKS]), {"pattern": ",", "type": "string"}))
    _replace(expectation["unless"], [_any_case(vocabulary.FIXES)])
    optimizers = [name.lower() for name in vocabulary.OPTIMIZERS]
    _replace(sections["Group"]["properties"]["type"], [_any_case(optimizers, r"(torch\.optim\.)?"), _IMPORT_PATH])
    _replace(sections["Scheduler"]["properties"]["type"], [_any_case(vocabulary.SCHEDULERS), _IMPORT_PATH])
    for name, tables in (("Group", vocabulary.OPTIMIZERS), ("Scheduler", vocabulary.SCHEDULERS)):
        sections[name]["properties"] |= {option: {} for options in tables.values() for option in options}
    # Only a `module:function` may have keys of its own.
    known = {"propertyNames": {"enum": list(sections["Scheduler"]["properties"])}}
    sections["Scheduler"] |= {"if": {"properties": {"type": _IMPORT_PATH}, "required": ["type"]}, "else": known}
    keys["matrix"] = {
        "description": "Dotted key -> list of values; one case for each combination.",
        "type": "object",
        "additionalProperties": {"type": "array", "minItems": 1},
    }
    for name, key in keys.items():
        if name not in ("optimizer", "phases"):
            _replace(key, [{word: value for word, value in key.items() if word != "description"}, {"type": "null"}])
    root["anyOf"] = [{"required": ["optimizer", "phases"]}, {"required": ["matrix"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root}


def _in_one_spelling(schema: Schema) -> Schema:
    """Releases of pydantic differ in whether they spell out what is implied, and in writing 0 or 0.0."""
    return {
        word: int(value) if isinstance(value, float) and value.is_integer() else value
        for word, value in schema.items()
        if (word, value) != ("additionalProperties", True)
    }


def json_schema_text() -> str:
    return json.dumps(json_schema(), indent=1, sort_keys=True) + "\n"


def _respell(key: Schema) -> None:
    if words := key.get("enum") or ("const" in key and [key["const"]]):
        _replace(key, [_any_case(words)])


def _replace(key: Schema, choices: list[Schema]) -> None:
    kept = {"description": key["description"]} if "description" in key else {}
    key.clear()
    key.update(kept, anyOf=choices)


def _one_or_many(item: Schema, *others: Schema) -> list[Schema]:
    return [item, {"type": "array", "items": item}, *others]


def _any_case(words: Iterable[str], prefix: str = "") -> Schema:
    """The list is for completion. JSON Schema's patterns have no flag for letter case."""
    spelled = ("".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": f"^{prefix}({'|'.join(spelled)})$"}]}


if __name__ == "__main__":
    print(json_schema_text(), end="")
