"""A scenario's `expect`: a known defect."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import BeforeValidator, Field

from harness.scenario import vocabulary
from harness.scenario.values import Section, Text, Words, listed, one_of
from harness.scenario.vocabulary import brief

Package = Literal["deepspeed", "torch", "accelerate", "transformers"]
CheckName = Annotated[str, one_of("check", *vocabulary.CHECKS)]
Checks = Annotated[list[CheckName], BeforeValidator(listed, json_schema_input_type=str | list[str])]


def _version_range(value: Any) -> str:
    if not isinstance(value, str):  # as a number, 0.20 has become 0.2
        raise ValueError(f"expected a range of versions in quotes, such as '==0.20.*', not {brief(value)}")
    spelled = f"=={value}" if value[:1].isdigit() else value
    try:
        SpecifierSet(spelled)
    except InvalidSpecifier:
        raise ValueError(f"expected a range of versions such as '>=0.19,<0.20.2', not {brief(value)}") from None
    return spelled


class Expectation(Section):
    """A known defect. Where it applies, the case must fail in this way and in no other."""

    check: Checks = Field(default=[])
    """The checks that must fail."""
    state: str | None = None
    """A state that must be among the differences."""
    error: Annotated[Text, Field(min_length=1)] | None = None
    """Text that the crash's message must contain."""
    inside: Words = Field(default=[])
    """A function that the crash must have come through, or that a rank must hang in; or several, of which one."""
    package: Annotated[Package, one_of("package", *get_args(Package))] = "deepspeed"
    """Whose defect it is, and so whose releases `versions` means."""
    versions: Annotated[str, BeforeValidator(_version_range)] | None = None
    """The releases that have the defect. On the others the case must pass."""
    unless: Annotated[str, one_of("fix", *vocabulary.FIXES)] | None = None
    """The fix that cures the defect. With it on, the case must pass."""
    reason: Text = ""
    link: str | None = None
    """The upstream report."""
