"""changed-settings: a clip or a setting of the loss scaler that the config has changed wins over the saved one.

Where the config is as it was, the saved value stands, since the script may have set it as it ran.
"""

from __future__ import annotations

from typing import Any

from harness.deepspeed_names import SCALER_FIELDS
from harness.fixes import coverage
from harness.fixes.patching import ENGINE, Fix, Wrapper, warn
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting

_NAME = "changed-settings"
_CLIP = ("gradient_clipping",)
_SCALING = tuple(
    f"fp16.{name}"
    for name in ("loss_scale", "loss_scale_window", "min_loss_scale", "hysteresis", "consecutive_hysteresis")
)
_SCALER_SETTINGS = ("scale_window", "min_scale", "delayed_shift", "consecutive_hysteresis")


def _load(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    optimizer = engine.optimizer
    if optimizer is None or optimizer is engine.basic_optimizer:  # without a wrapper, no setting is loaded
        return upstream(engine, *arguments, **keywords)
    clip, place = getattr(optimizer, "clip_grad", None), _place_of_scaler(engine)
    scaler = getattr(optimizer, place) if place else None
    fresh = dict(vars(scaler)) if scaler else {}
    path, client_state = upstream(engine, *arguments, **keywords)
    saved_config = (client_state or {}).get("ds_config")

    def wins(options: tuple[str, ...]) -> bool:
        return _has_changed(engine, saved_config, options) and coverage.covers(_NAME, coverage.unknown_engine(engine))

    if clip is not None and optimizer.clip_grad != clip and wins(_CLIP):
        warn(_NAME, f"the config's clip of {clip} is used, where DeepSpeed takes the saved {optimizer.clip_grad}")
        optimizer.clip_grad = clip
    if place and _settings(loaded := dict(vars(getattr(optimizer, place)))) != _settings(fresh) and wins(_SCALING):
        warn(_NAME, "the config's settings of the loss scaler are used, where DeepSpeed takes the saved ones")
        if _is_dynamic(loaded) and _is_dynamic(fresh):
            fresh |= {name: loaded[name] for name in SCALER_FIELDS}
        vars(scaler).update(fresh)
        setattr(optimizer, place, scaler)
        if "dynamic_loss_scale" in vars(optimizer):
            optimizer.dynamic_loss_scale = _is_dynamic(fresh)
    return path, client_state


def _place_of_scaler(engine: Any) -> str | None:
    """ZeRO replaces its scaler with the saved one, and ZeRO-0's wrappers write into theirs."""
    places = ("loss_scaler", "loss_scale_config") if engine.fp16_enabled() else ()
    return next((place for place in places if place in vars(engine.optimizer)), None)


def _is_dynamic(scaler: dict[str, Any]) -> bool:
    return bool(scaler.get("dynamic") or scaler.get("dynamic_loss_scale"))


def _settings(scaler: dict[str, Any]) -> object:
    return [scaler.get(name) for name in _SCALER_SETTINGS] if _is_dynamic(scaler) else scaler["cur_scale"]


def _has_changed(engine: Any, saved_config: Any, options: tuple[str, ...]) -> bool:
    """Of a config that was given as a file, only the path is saved. What the new one states then counts as changed."""
    saved = saved_config if isinstance(saved_config, dict) else {}
    return any(setting(engine._config._param_dict, option) != setting(saved, option) for option in options)


def _can_matter(scenario: Scenario) -> bool:
    phases = range(len(scenario.phases))
    settings = [(scenario.clip_in(index), phase_config(scenario, index).get("fp16")) for index in phases]
    return any(own != settings[0] for own in settings)


FIX = Fix(
    name=_NAME,
    wrong="A load replaces the config's clip and loss scaler's settings with the saved ones, so changes are lost.",
    remove_when="DeepSpeed's optimizers load only what their scaler has learnt.",
    can_matter=_can_matter,
    wraps=lambda: {f"{ENGINE}.load_checkpoint": _load},
)
