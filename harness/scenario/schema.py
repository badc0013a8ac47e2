"""The keys of a scenario file, but for those in `models`. Rules that span several keys are in `rules`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from harness.errors import InputError
from harness.scenario import vocabulary
from harness.scenario.layout import Layout
from harness.scenario.models import MODELS, Mlp, Model
from harness.scenario.values import (
    Amount,
    Count,
    Degree,
    ImportPath,
    Natural,
    RawConfig,
    Section,
    Text,
    Words,
    import_path,
    listed,
    not_boolean,
    one_of,
)
from harness.scenario.vocabulary import brief, canonical, unknown

_DEFAULT_ROWS = 24


def _version_range(value: Any) -> str:
    if not isinstance(value, str):  # as a number, 0.20 has become 0.2
        raise ValueError(f"expected a range of versions in quotes, such as '==0.20.*', not {brief(value)}")
    spelled = f"=={value}" if value[:1].isdigit() else value
    try:
        SpecifierSet(spelled)
    except InvalidSpecifier:
        raise ValueError(f"expected a range of versions such as '>=0.19,<0.20.2', not {brief(value)}") from None
    return spelled


def parse_fixes(value: Any) -> list[str]:
    """`all`, `none`, a list of names or names joined by commas, as a list in alphabetical order."""
    if value is None or value is False:
        return []
    words = value.split(",") if isinstance(value, str) else listed(value)
    names = [str(word).strip().lower().replace("_", "-") for word in words]
    if names in (["all"], ["none"]):
        return list(vocabulary.FIXES) if names == ["all"] else []
    for name in names:
        if name in ("all", "none"):
            raise ValueError(f"{name!r} cannot stand beside other names")
        if name not in vocabulary.FIXES:
            raise ValueError(unknown("fix", name, ("all", "none", *vocabulary.FIXES)))
    return [name for name in vocabulary.FIXES if name in names]


def _check_names(value: Any) -> Any:
    """`all`, a list of names, or names joined by commas."""
    words = value.split(",") if isinstance(value, str) else listed(value)
    return list(vocabulary.CHECKS) if [str(word).strip().lower() for word in words] == ["all"] else words


def _without_repeats(names: list[str]) -> list[str]:
    return sorted(set(names))


def requested_fixes(names: str | Iterable[str]) -> list[str]:
    """`parse_fixes` for an option or an argument, where a mistake has no place in a file."""
    try:
        return parse_fixes(names if isinstance(names, str) else list(names))
    except ValueError as error:
        raise InputError(str(error)) from None


Fixes = Annotated[list[str], BeforeValidator(parse_fixes, json_schema_input_type=str | list[str])]
CheckName = Annotated[str, one_of("check", *vocabulary.CHECKS)]
Checks = Annotated[list[CheckName], BeforeValidator(listed, json_schema_input_type=str | list[str])]


class _WithOptions(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Group(_WithOptions):
    """A parameter group. Its other keys go to the optimizer."""

    params: Words | None = None
    """`matrices`, `vectors` or globs. The first group that matches wins; a group without it takes the rest."""
    type: str
    """`muon` for DeepSpeed's, `torch.optim.Muon` for torch's, any other `torch.optim` name, or `module:Class`."""

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        if ":" in name:
            return import_path(name)
        if reason := vocabulary.UNUSABLE_OPTIMIZERS.get(name.lower()):
            raise ValueError(reason)
        if namesake := vocabulary.TORCH_NAMESAKES.get(name.lower()):
            return namesake
        if spelled := canonical(name.removeprefix("torch.optim."), vocabulary.OPTIMIZERS):
            return spelled
        raise ValueError(unknown("optimizer", name, [known.lower() for known in vocabulary.OPTIMIZERS]))


class Scheduler(_WithOptions):
    """A learning-rate schedule. Its other keys go to the scheduler."""

    type: Annotated[str, one_of("scheduler", *vocabulary.SCHEDULERS)]

    @model_validator(mode="before")
    @classmethod
    def _whole_steps(cls, given: Any) -> Any:
        """1e3 steps are 1000."""
        if not isinstance(given, dict):
            return given
        counts = {key: value for key, value in given.items() if str(key).endswith("steps") and isinstance(value, float)}
        return given | {key: int(value) for key, value in counts.items() if value.is_integer()}

    @property
    def is_deepspeeds(self) -> bool:
        return self.type in vocabulary.DEEPSPEED_SCHEDULERS


class Phase(Section):
    """One set of fresh ranks."""

    zero: Annotated[int, Field(ge=0, le=3), BeforeValidator(not_boolean)]
    dp: Degree
    tp: Degree = 1
    accumulate: Degree = 1
    steps: Annotated[int, Field(ge=1, le=100_000), BeforeValidator(not_boolean)] = 3
    resume: Annotated[
        Literal["universal", "native", "direct"], one_of("way to resume", "universal", "native", "direct")
    ] = "universal"
    """Load a converted checkpoint, the engine's own at the same layout, or the engine's own at any layout."""
    zero_init: bool = False
    """Whether the model is built under `deepspeed.zero.Init`."""
    deepspeed: RawConfig = {}
    """Raw DeepSpeed config for this phase: a mapping, or a JSON file's path."""

    @property
    def layout(self) -> Layout:
        return Layout(self.zero, self.dp, self.tp, self.accumulate)

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    def __str__(self) -> str:
        return str(self.layout)


class Expectation(Section):
    """A known defect. Where it applies, the case must fail in this way and in no other."""

    check: Checks = []
    """The checks that must fail."""
    state: str | None = None
    """A state that must be among the differences."""
    error: Annotated[Text, Field(min_length=1)] | None = None
    """Text that the crash's message must contain."""
    inside: Words = []
    """A function that the crash must have come through, or that a rank must hang in; or several, of which one."""
    versions: Annotated[str, BeforeValidator(_version_range)] | None = None
    """The DeepSpeed releases that have the defect. On the others the case must pass."""
    unless: Annotated[str, one_of("fix", *vocabulary.FIXES)] | None = None
    """The fix that cures the defect. With it on, the case must pass."""
    reason: Text = ""
    link: str | None = None
    """The upstream report."""


class Scenario(Section):
    """A run to train, save, convert, resume and compare."""

    name: Annotated[Text, Field(min_length=1)] = "scenario"
    description: Text = ""
    model: Annotated[Model, Field(discriminator="type")] = Mlp()
    optimizer: Annotated[
        list[Group], Field(min_length=1), BeforeValidator(listed, json_schema_input_type=Group | list[Group])
    ]
    scheduler: Scheduler | None = None
    clip: Amount = 0.0
    """The global gradient norm to clip to; 0 is off."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"], one_of("precision", "fp32", "bf16", "fp16")] = "fp32"
    frontend: Annotated[
        Literal["deepspeed", "accelerate", "trainer"], one_of("frontend", "deepspeed", "accelerate", "trainer")
    ] = "deepspeed"
    phases: Annotated[
        list[Phase], Field(min_length=1), BeforeValidator(listed, json_schema_input_type=Phase | list[Phase])
    ]
    deepspeed: RawConfig = {}
    """Raw DeepSpeed config, merged over the generated one: a mapping, or a JSON file's path."""
    fixes: Fixes = list(vocabulary.FIXES)
    """`all`, `none` (stock code, stock converter) or a list of names."""
    checks: Annotated[Checks, Field(min_length=1), BeforeValidator(_check_names), AfterValidator(_without_repeats)] = (
        list(vocabulary.CHECKS)
    )
    """`all`, or those to run. The result names the others as not compared."""
    expect: Annotated[
        list[Expectation], BeforeValidator(listed, json_schema_input_type=Expectation | list[Expectation])
    ] = []
    batch: Count | None = None
    """The global batch. By default the smallest of at least 24 rows that fits every phase."""
    seed: Natural = 0
    timeout: Annotated[float, Field(gt=0, le=1e6), BeforeValidator(not_boolean)] = 300.0
    """Seconds for each phase."""
    overflow: Annotated[list[Count], BeforeValidator(listed, json_schema_input_type=int | list[int])] = []
    """Steps, counted from 1 across phases, at which one rank's fp16 gradients overflow."""
    orthogonalize: Annotated[Literal["whole", "per-shard"], one_of("way", "whole", "per-shard")] = "whole"
    """Whether Muon under TP is meant to orthogonalise the whole matrix or each shard alone."""
    kernels: Annotated[Literal["auto", "portable", "native"], one_of("kernels", "auto", "portable", "native")] = "auto"
    """`portable`: torch's Adam and fp32 Newton-Schulz. `native`: those of a GPU run. `auto`: native on CUDA."""
    setup: ImportPath | None = None
    """`module:function`, called as `(phase, rank)` in each rank and, with rank None, before each conversion."""
    marks: Words = []
    """pytest markers for the scenario's items."""

    @field_validator("model", mode="before")
    @classmethod
    def _spell_model_type(cls, model: Any) -> Any:
        model = {"type": model} if isinstance(model, str) else model
        if not isinstance(model, dict):
            return model
        name = model.get("type", "mlp")
        if not isinstance(name, str) or not (spelled := canonical(name, MODELS)):
            raise ValueError(unknown("model type", name, MODELS))
        return model | {"type": spelled}

    @property
    def rows(self) -> int:
        """The global batch."""
        divisor = math.lcm(*(phase.dp * phase.accumulate for phase in self.phases))
        return self.batch or divisor * -(-_DEFAULT_ROWS // divisor)

    def uses(self, optimizer_type: str) -> bool:
        return any(group.type == optimizer_type for group in self.optimizer)

    def steps_before(self, phase: int) -> int:
        return sum(earlier.steps for earlier in self.phases[:phase])
