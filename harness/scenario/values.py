"""The kinds of value that a scenario's keys take."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from harness.scenario.vocabulary import brief, canonical, unknown

_IMPORT_PATH = re.compile(r"[\w.-]+:[\w.]+")


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def one_of(what: str, *choices: str) -> BeforeValidator:
    def spelled(value: Any) -> str:
        if isinstance(value, str) and (choice := canonical(value, choices)):
            return choice
        raise ValueError(unknown(what, value, choices))

    return BeforeValidator(spelled)


def import_path(value: str) -> str:
    if not _IMPORT_PATH.fullmatch(value):
        raise ValueError(f"expected 'module:name', not {brief(value)}")
    return value


Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(not_boolean)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(not_boolean)]
Degree = Annotated[int, Field(ge=1, le=4096), BeforeValidator(not_boolean)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(not_boolean)]
Text = Annotated[str, BeforeValidator(_as_text)]
Words = Annotated[list[str], BeforeValidator(listed, json_schema_input_type=str | list[str])]
ImportPath = Annotated[str, AfterValidator(import_path)]
RawConfig = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
