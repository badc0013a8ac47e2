"""What a fix is, and how it wraps upstream code reversibly."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import wrapt

from harness.scenario.schema import Scenario

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
PIPELINE_ENGINE = "deepspeed.runtime.pipe.engine:PipelineEngine"
ZERO12 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
ZERO3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
FUSED = "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer"
UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer"
BF16 = "deepspeed.runtime.bf16_optimizer:BF16_Optimizer"

Wrapper = Callable[..., Any]  # called with the upstream function, then with that function's arguments
_ABSENT = object()
_WRAPPERS: dict[Any, tuple[Patches, Any]] = {}  # who made each, and what it wraps


@dataclass(frozen=True)
class Fix:
    """A script may apply fixes one by one, so two that wrap the same function must work in either order."""

    name: str
    wrong: str
    remove_when: str
    can_matter: Callable[[Scenario], bool]  # whether it can decide that scenario's verdict, and so may be its cure
    wraps: Callable[[], dict[str, Wrapper]] = dict  # by "module:Class.method". A function, so that it may import torch
    is_wanted: Callable[[Scenario], bool] = lambda scenario: True  # false where a scenario asks for stock behaviour
    uses: tuple[str, ...] = ()  # upstream names that the wrappers call
    wraps_on_import: dict[str, Wrapper] = field(default_factory=dict)  # in packages that the script may never import
    link: str | None = None
    package: Literal["deepspeed", "accelerate"] = "deepspeed"  # applying a fix imports only the first
    tested: str = ">=0.19.9,<=0.20.4"  # releases of that package
    only_around: tuple[str, ...] = ()  # if there are any, it is nothing to a script that calls none of these
    needed: str = ""  # the releases that have the defect, if some are known not to

    @property
    def package_name(self) -> str:
        return {"deepspeed": "DeepSpeed", "accelerate": "Accelerate"}[self.package]


@dataclass(frozen=True)
class FixStatus:
    """`state` is `applied`, `not applied`, `not needed` or `unsupported`; `detail` says why."""

    name: str
    state: Literal["applied", "not applied", "not needed", "unsupported"]
    detail: str = ""


def find(target: str) -> tuple[Any, str]:
    """The object that holds `target`, and its name there. Raises AttributeError or ImportError if there is none."""
    module, _, dotted = target.partition(":")
    *holders, name = dotted.split(".")
    holder = functools.reduce(getattr, holders, importlib.import_module(module))
    getattr(holder, name)
    return holder, name


def warn(fix: str, message: str) -> None:
    warnings.warn(f"optim-roundtrip fix {fix}: {message}", RuntimeWarning, stacklevel=2)


class Patches:
    """One fix's wrappers. Once undone, a wrapper that something else has wrapped in turn only passes calls on."""

    def __init__(self, on_unrecognised: Callable[[str], None]) -> None:
        self.is_active = True
        self.on_unrecognised = on_unrecognised
        self._places: list[tuple[Any, str]] = []

    def wrap(self, target: str, wrapper: Wrapper) -> None:
        holder, name = find(target)
        upstream = getattr(holder, name)

        # Without __dict__: torch.compile marks its functions there, and would unwrap ours as if it were its own.
        @functools.wraps(upstream, updated=())
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(upstream, *arguments, **keywords) if self.is_active else upstream(*arguments, **keywords)

        if getattr(upstream, "hooked", False):
            vars(wrapped)["hooked"] = True  # or torch would add an optimizer's step hooks a second time
        _WRAPPERS[wrapped] = (self, upstream)
        setattr(holder, name, wrapped)
        self._places.append((holder, name))

    def wrap_on_import(self, target: str, wrapper: Wrapper) -> None:
        def imported(_: Any) -> None:
            try:
                if self.is_active:
                    self.wrap(target, wrapper)
            except AttributeError:
                self.on_unrecognised(target)

        module = target.partition(":")[0]
        if module in sys.modules:
            imported(None)
        else:
            wrapt.register_post_import_hook(imported, module)

    def undo(self) -> None:
        self.is_active = False
        for holder, name in self._places:
            # Beneath may lie the wrapper of a fix that was undone while this one covered it.
            while (found := _WRAPPERS.get(vars(holder)[name])) and not found[0].is_active:
                del _WRAPPERS[vars(holder)[name]]
                setattr(holder, name, found[1])


@contextlib.contextmanager
def overridden(instance: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes or methods for the length of a block."""
    own = vars(instance)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del own[name]
            else:
                own[name] = value
