"""A mistake at a place in a scenario, and pydantic's complaints put in the same terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.scenario import models, schema
from harness.scenario.loads import LoadOptions
from harness.scenario.source import KeyPath
from harness.scenario.vocabulary import brief, unknown

_SECTIONS: dict[Any, type[BaseModel]] = {"phases": schema.Phase, "expect": schema.Expectation}


class Problem(Exception):
    """Raised where the keys are known and the file is not; `Case.error` adds the file and the line."""

    def __init__(self, keys: KeyPath, cause: str) -> None:
        super().__init__(keys, cause)
        self.keys = keys
        self.cause = cause


def first_problem(error: ValidationError) -> Problem:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    complaint = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    keys = tuple(complaint["loc"])
    section = _SECTIONS.get(keys[0], schema.Scenario) if len(keys) > 1 else schema.Scenario
    if keys[:1] == ("model",) and len(keys) > 1:
        section, keys = models.MODELS[str(keys[1])], ("model", *keys[2:])  # pydantic inserts the model's type
    if keys[:1] == ("phases",) and "load" in keys[:-1]:
        section = LoadOptions
    if keys[:2] == ("model", "config"):
        keys = keys[:2]
    return Problem(keys, _cause(complaint, section))


def _cause(complaint: Mapping[str, Any], section: type[BaseModel]) -> str:
    kind, given = complaint["type"], complaint["input"]
    if kind == "extra_forbidden":
        key = complaint["loc"][-1]
        if given is None and ":" in key:
            return f"a space is missing after the colon in {brief(key)}"
        also = ["matrix"] if section is schema.Scenario else []
        return unknown("key", key, [*section.model_fields, *also])
    if kind == "missing":
        key = complaint["loc"][-1]
        near = [name for name in given if key in str(name).lower() or sorted(str(name)) == sorted(key)]
        return f"the key {key!r} is required" + (f"; is {brief(near[0])} meant to be it?" if near else "")
    if kind == "value_error":
        return str(complaint["ctx"]["error"])
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return f"expected a mapping of keys to values, not {brief(given)}"
    message = complaint["msg"].replace("Input should", "should").partition(", unable")[0].partition(" after valid")[0]
    return f"{message[0].lower()}{message[1:]}, not {'nothing' if given is None else brief(given)}"
