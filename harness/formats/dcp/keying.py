"""Under which keys a script puts the model, the optimizer and the scheduler. DCP itself has no rule for that."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from harness.errors import InputError
from harness.formats.dcp.nesting import KeyPath, dotted

_OF_AN_ADAPTER = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


@dataclass(frozen=True)
class Keying:
    name: str = "plain"
    model: KeyPath = ("model",)
    optimizers: tuple[KeyPath, ...] = (("optim",),)  # one for all groups, or one for each group
    scheduler: KeyPath = ("scheduler",)
    step: KeyPath = ("step",)
    is_flattened: bool = False  # as by `flatten_optimizer_state_dict`
    keeps_groups: bool = False  # for a script that gives Trainer an optimizer of its own

    @property
    def is_accelerates(self) -> bool:
        """Then the model and the optimizer are saved apart, and the rest is in files beside them."""
        return self.name.startswith("accelerate")

    def __str__(self) -> str:
        """As `--keys` takes it."""
        preset, words = PRESETS[self.name], [self.name]
        for field in ("model", "scheduler", "step"):
            if getattr(self, field) != getattr(preset, field):
                words.append(f"{field}={dotted(getattr(self, field))}")
        if self.optimizers != preset.optimizers:
            words.append(f"optimizer={'+'.join(map(dotted, self.optimizers))}")
        if self.is_flattened and not preset.is_flattened:
            words.append("flattened")
        return ",".join(words)


PRESETS = {
    keying.name: keying
    for keying in (
        Keying(),
        Keying("app", ("app", "model"), (("app", "optim"),), ("app", "scheduler"), ("app", "step")),
        Keying("accelerate", optimizers=(("optimizer",),)),
        Keying("accelerate-full", optimizers=(("optimizer",),)),
        Keying("torchtitan", (), (("optimizer",),), ("lr_scheduler",), ("train_state", "step"), is_flattened=True),
    )
}
_SYNONYMS = {"trainer": "accelerate", "trainer-full": "accelerate-full"}


def parse_keying(text: str) -> Keying:
    words = [word.strip() for word in text.split(",")]
    first = _SYNONYMS.get(words[0], words[0])
    keying, changes = (PRESETS[first], words[1:]) if first in PRESETS else (Keying(), words)
    if keying.is_accelerates and changes == ["same-groups"]:
        return replace(keying, keeps_groups=True)
    if changes and keying.is_accelerates:
        raise InputError(f"keys: Accelerate fixes its own keys, so only same-groups can follow {words[0]!r}")
    for word in changes:
        field, is_given, value = word.partition("=")
        if word == "flattened":
            keying = replace(keying, is_flattened=True)
        elif field == "optimizer" and all(value.split("+")):
            keying = replace(keying, optimizers=tuple(map(_path, value.split("+"))))
        elif (field == "model" and is_given) or (field in ("scheduler", "step") and value):
            keying = replace(keying, **{field: _path(value)})  # type: ignore[arg-type]
        else:
            raise InputError(
                f"keys: {word!r} is not understood. Give one of {', '.join([*PRESETS, *_SYNONYMS])}, and after "
                "commas any of model=KEY, optimizer=KEY, scheduler=KEY, step=KEY and flattened"
            )
    return keying


def _path(text: str) -> KeyPath:
    return tuple(text.split(".")) if text else ()


def adapters_name(name: str) -> str:
    """What PEFT calls a parameter of its default adapter in what it saves."""
    return _OF_AN_ADAPTER.sub("", name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector"))
