"""Turns an Accelerate config into the DeepSpeed config that `accelerate launch` would make of it."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import Any

from harness.commands.check import keys
from harness.commands.check.draft import Draft
from harness.scenario.config_file import read_json
from harness.scenario.source import Document, KeyPath
from harness.scenario.vocabulary import brief, unknown

_RELEASE = "1.16"  # whose keys these are
_SECTION = "deepspeed_config"
_FILE = f"{_SECTION}.deepspeed_config_file"
_ZERO = "zero_optimization"
# Each key of `deepspeed_config`, with DeepSpeed's key for it and the value that Accelerate gives that by default.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "zero_stage": (f"{_ZERO}.stage", 2),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", "auto"),
    "gradient_clipping": ("gradient_clipping", "auto"),
    "offload_optimizer_device": (f"{_ZERO}.offload_optimizer.device", "none"),
    "offload_param_device": (f"{_ZERO}.offload_param.device", "none"),
    "offload_optimizer_nvme_path": (f"{_ZERO}.offload_optimizer.nvme_path", None),
    "offload_param_nvme_path": (f"{_ZERO}.offload_param.nvme_path", None),
    "zero3_save_16bit_model": (f"{_ZERO}.stage3_gather_16bit_weights_on_model_save", False),
}
_ALWAYS_SET = ("zero_stage", "gradient_accumulation_steps", "gradient_clipping")
_DEVICES = ("none", "cpu", "nvme")
_PRECISIONS = ("no", "bf16", "fp16", "fp8")
# These say where and how the processes start, or belong to another distributed_type.
_OF_THE_LAUNCH = (
    "compute_environment debug use_cpu machine_rank num_machines gpu_ids main_process_ip main_process_port "
    "rdzv_backend same_network main_training_function enable_cpu_affinity mpirun_config downcast_bf16 tpu_name "
    "tpu_zone tpu_use_cluster tpu_use_sudo command_file commands tpu_vm tpu_env fsdp_config megatron_lm_config "
    f"fp8_config {_SECTION}.deepspeed_multinode_launcher {_SECTION}.deepspeed_hostfile "
    f"{_SECTION}.deepspeed_exclusion_filter {_SECTION}.deepspeed_inclusion_filter"
)
_OTHER_KEYS = "num_processes mixed_precision dynamo_config parallelism_config"
_OTHER_OF_SECTION = "deepspeed_config_file zero3_init_flag deepspeed_moe_layer_cls_names"


def is_accelerates(document: Document) -> bool:
    return isinstance(document.data, dict) and not {"distributed_type", _SECTION}.isdisjoint(document.data)


def translate(document: Document) -> Draft:
    given = Draft(document)
    _require_deepspeed(given)
    is_named = given.get(_FILE) not in (None, "none")
    draft = _from_named_file(given) if is_named else _from_settings(given)
    given.take(_FILE)
    draft.notes = given.notes
    draft.is_accelerates = True
    draft.has_zero_init = _switch(given, f"{_SECTION}.zero3_init_flag", default=True)
    _leave_out_untried(given)
    _review_rest(given)
    return draft


def _require_deepspeed(given: Draft) -> None:
    if (kind := given.take(key := "distributed_type")) is None:
        raise given.error(key, "Accelerate needs this key; for DeepSpeed it is DEEPSPEED")
    if kind != "DEEPSPEED":
        if "DEEPSPEED" in str(kind).upper():
            raise given.error(key, f"Accelerate knows this only as DEEPSPEED, not {brief(kind)}")
        raise given.error(
            key,
            f"this Accelerate config is for {'one process' if not kind or kind == 'NO' else brief(kind)}, and `check` "
            "knows only DEEPSPEED. `roundtrip verify -- accelerate launch ...` checks the script itself",
        )
    for section in (_SECTION, "parallelism_config", "dynamo_config"):
        if given.get(section) is None:
            given.put(section, {})
        if not isinstance(given.get(section), dict):
            raise given.error(section, f"expected a mapping of keys to values, not {brief(given.get(section))}")


def _from_settings(given: Draft) -> Draft:
    made = Draft(Document(given.document.path, {}))
    lines: dict[KeyPath, int] = {}
    for name, (theirs, default) in _SETTINGS.items():
        key = f"{_SECTION}.{name}"
        value = _switch(given, key, default) if isinstance(default, bool) else _spelled(given.take(key, default))
        if name.endswith("_device") and value not in _DEVICES:
            raise given.error(key, unknown("device", value, _DEVICES))
        if value != default or name in _ALWAYS_SET:
            made.put(theirs, value)
            lines[tuple(theirs.split("."))] = given.line(key)
    precision = _precision(given)
    if precision == "fp16":
        made.put("fp16", {"enabled": True, "auto_cast": True})
    elif precision != "no":
        made.put("bf16", {"enabled": True})
    return Draft(Document(given.document.path, made.rest, lines))


def _spelled(value: Any) -> Any:
    """Accelerate hands each value on as text, so quotes and capitals mean nothing."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return float(text) if re.fullmatch(r"[0-9]{1,20}(\.[0-9]*)?(e-?[0-9]{1,2})?", text) else text


def _switch(given: Draft, key: str, default: bool) -> bool:
    value = given.take(key, default)
    if str(value).lower() not in ("true", "false"):
        raise given.error(key, f"expected true or false, not {brief(value)}")
    return str(value).lower() == "true"


def _precision(given: Draft) -> str:
    """Accelerate reads every key of `deepspeed_config` as one of its own options, and so this one too."""
    precision = "fp16" if given.take("fp16") else None  # as early releases wrote it
    for key in ("mixed_precision", f"{_SECTION}.mixed_precision"):
        if (value := given.take(key)) is not None:
            precision = "no" if value is False else _spelled(value)  # without quotes, YAML reads `no` as false
            if precision not in _PRECISIONS:
                raise given.error(key, unknown("precision", value, _PRECISIONS))
            if precision == "fp8":
                given.leave_out(key, "fp8 needs a GPU's own layers, so the run was in bf16", decides=True)
    return precision or given.substitute("mixed_precision", None, "no", "if your script sets one, give --precision")


def _from_named_file(given: Draft) -> Draft:
    for key in [*(f"{_SECTION}.{name}" for name in (*_SETTINGS, "mixed_precision")), "mixed_precision"]:
        if given.take(key) is not None:
            raise given.error(key, "Accelerate refuses this beside deepspeed_config_file; set it in that file alone")
    draft = Draft(read_json(_named_file(given)))
    if not draft.has(_ZERO):
        raise draft.error(_ZERO, "Accelerate refuses a DeepSpeed config without this section")
    for theirs, default in _SETTINGS.values():
        if draft.get(theirs) == "auto" and default != "auto":
            draft.put(theirs, given.substitute(theirs, "auto", default, "as Accelerate fills it"))
    draft.rest.setdefault("gradient_accumulation_steps", 1)
    return draft


def _named_file(given: Draft) -> Path:
    """Accelerate looks in the folder that it is started in, which is often the config's or one above that."""
    name = given.get(_FILE)
    if not isinstance(name, str) or "\0" in name:
        raise given.error(_FILE, f"expected the path of a file, not {brief(name)}")
    for folder in (Path(), *given.document.path.absolute().parents):
        if os.path.isfile(path := folder / name.replace("\\", "/")):  # noqa: PTH113  (never raises)
            if path != Path(name):
                given.substitute(_FILE, name, str(path), "it is not found from the current folder")
            return path
    raise given.error(_FILE, f"{brief(name)} is not found from the current folder, the config's or any above that")


def _leave_out_untried(given: Draft) -> None:
    if (count := given.take("num_processes")) is not None:
        given.substitute("num_processes", count, "each layout's", "--from and --to set it")
    for name, size in given.take("parallelism_config").items():
        if re.search(r"(^|_)(tp|cp|sp|ep)_size$", name) and _spelled(size) not in (None, 1):
            given.leave_out(f"parallelism_config.{name}", keys.OWN_MODEL, decides=True)
    dynamo = given.take("dynamo_config")
    backend = given.take("dynamo_backend") or dynamo.get("dynamo_backend") or dynamo.get("backend") or "no"
    if str(backend).lower() != "no":
        given.leave_out("dynamo_config", "the model was not compiled", decides=False)
    if given.get(key := f"{_SECTION}.deepspeed_moe_layer_cls_names"):
        given.leave_out(key, keys.OWN_MODEL, decides=False)
    given.take(key)
    if launching := [key for key in _OF_THE_LAUNCH.split() if given.take(key)]:
        given.notes.unchecked.append(f"{', '.join(launching)}: the harness starts its own processes")


def _review_rest(given: Draft) -> None:
    of_section = [*_SETTINGS, *_OTHER_OF_SECTION.split()]
    for name in given.take(_SECTION):
        given.warn(f"{_SECTION} has {brief(name)}, which does not reach DeepSpeed.{_nearest(name, of_section)}")
    for name in given.rest:
        advice = _nearest(name, f"{_OF_THE_LAUNCH} {_OTHER_KEYS} {_SECTION}".split())
        if name in of_section:
            advice = f" It belongs under {_SECTION}."
        given.warn(f"{brief(name)} was not read. Accelerate {_RELEASE} has no such key, and refuses the file.{advice}")


def _nearest(name: str, choices: list[str]) -> str:
    matches = difflib.get_close_matches(name[:80], choices, 1, cutoff=0.8)
    return f" Did you mean {matches[0]!r}?" if matches else ""
