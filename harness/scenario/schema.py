"""The keys of a scenario file, but for those in `models`. Rules that span several keys are in `rules`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from harness.errors import InputError
from harness.scenario import vocabulary
from harness.scenario.expectation import Checks, Expectation
from harness.scenario.layout import EngineName, Layout
from harness.scenario.loads import LoadOptions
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
from harness.scenario.vocabulary import canonical, unknown

_DEFAULT_ROWS = 24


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

    type: str
    """One of DeepSpeed's or torch's by its name, or `module:function`, which is called with the optimizer."""

    @field_validator("type", mode="before")
    @classmethod
    def _known(cls, name: Any) -> str:
        if isinstance(name, str) and ":" in name:
            return import_path(name)
        if isinstance(name, str) and (spelled := canonical(name, vocabulary.SCHEDULERS)):
            return spelled
        raise ValueError(unknown("scheduler", name, vocabulary.SCHEDULERS))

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

    @property
    def is_imported(self) -> bool:
        return ":" in self.type


class Phase(Section):
    """One set of fresh ranks."""

    engine: Annotated[EngineName, one_of("engine", *get_args(EngineName))] = "deepspeed"
    zero: Annotated[int, Field(ge=0, le=3), BeforeValidator(not_boolean)]
    """The ZeRO stage. It belongs to `deepspeed` alone."""
    dp: Degree
    tp: Degree = 1
    ep: Degree = 1
    """The expert-parallel degree, which divides `dp`."""
    pp: Degree = 1
    """The pipeline's stages, which multiply the ranks."""
    sp: Degree = 1
    """The ranks that share each sequence under Ulysses, which multiply the ranks."""
    replicas: Degree = 1
    """For `fsdp2`: the copies of each shard among the `dp` ranks (HSDP)."""
    accumulate: Degree = 1
    steps: Annotated[int, Field(ge=1, le=100_000), BeforeValidator(not_boolean)] = 3
    resume: Annotated[
        Literal["universal", "native", "direct"], one_of("way to resume", "universal", "native", "direct")
    ] = "universal"
    """Load a converted checkpoint, the engine's own at the same layout, or the engine's own at any layout.

    Between torch's engines all three load the DCP folder itself. To or from DeepSpeed only `universal` works.
    """
    load: LoadOptions = LoadOptions()
    """Which save it resumes from, and how much of it."""
    clip: Amount | None = None
    """In place of the scenario's."""
    zero_init: bool = False
    """Whether the model is built under `deepspeed.zero.Init`."""
    deepspeed: RawConfig = {}
    """Raw DeepSpeed config for this phase: a mapping, or a JSON file's path."""

    @model_validator(mode="before")
    @classmethod
    def _stage_of_other_engines(cls, given: Any) -> Any:
        if not isinstance(given, dict) or canonical(str(given.get("engine", "deepspeed")), ["deepspeed"]):
            return given
        if "zero" in given and (engine := canonical(str(given["engine"]), get_args(EngineName))):
            raise ValueError(f"'zero' is DeepSpeed's stage, and {engine} has none; leave it out")
        return given | {"zero": 0}

    @model_serializer(mode="wrap")
    def _as_written(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key != "zero" or self.is_deepspeeds}

    @property
    def layout(self) -> Layout:
        return Layout(
            self.zero, self.dp, self.tp, self.accumulate, self.engine, self.ep, self.pp, self.sp, self.replicas
        )

    @property
    def is_deepspeeds(self) -> bool:
        return self.engine == "deepspeed"

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    def __str__(self) -> str:
        return str(self.layout)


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
    getters: bool = True
    """Whether `restore` also compares what the engine's getters of whole tensors give."""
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

    @property
    def prepares_scheduler(self) -> bool:
        """Whether the scheduler goes through `accelerator.prepare`, and so ticks once for each process.

        Accelerate takes none beside an optimizer or a scheduler that the config names.
        """
        configs = [self.deepspeed, *(phase.deepspeed for phase in self.phases)]
        is_configured = any("optimizer" in config or "scheduler" in config for config in configs)
        is_scripts = self.scheduler is not None and not self.scheduler.is_deepspeeds and not is_configured
        return self.frontend == "accelerate" and is_scripts

    def clip_in(self, phase: int) -> float:
        own = self.phases[phase].clip
        return self.clip if own is None else own

    def source_of(self, phase: int) -> int:
        """The phase whose save it loads. Not for the first."""
        named = self.phases[phase].load.phase
        return phase - 1 if named is None else named

    def resumers_of(self, phase: int) -> list[int]:
        return [later for later in range(phase + 1, len(self.phases)) if self.source_of(later) == phase]

    def is_converted(self, phase: int) -> bool:
        return any(self.phases[later].resume == "universal" for later in self.resumers_of(phase))

    def loads_everything(self, phase: int) -> bool:
        load = self.phases[phase].load
        return load.takes_optimizer and (load.takes_scheduler or self.scheduler is None)

    def lineage(self, phase: int) -> list[int]:
        """The phases that lead to this one, from the first on, and itself."""
        phases = [phase]
        while phases[-1]:
            phases.append(self.source_of(phases[-1]))
        return phases[::-1]

    def steps_before(self, phase: int) -> int:
        """A phase that loads an older save takes the steps after that save again."""
        return sum(self.phases[earlier].steps for earlier in self.lineage(phase)[:-1])

    def steps_through(self, phase: int) -> int:
        return self.steps_before(phase) + self.phases[phase].steps

    def steps_counted(self, phase: int) -> int:
        """By the engine, at the phase's end. One that has loaded the model alone counts from zero."""
        count = 0
        for own in (self.phases[index] for index in self.lineage(phase)):
            count = own.steps if own.load.module_only else count + own.steps
        return count

    @property
    def last_step(self) -> int:
        return max(map(self.steps_through, range(len(self.phases))))
