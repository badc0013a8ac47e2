"""What may differ in the files around two equal checkpoints, and why. docs/reference/diff.md has the same list."""

from __future__ import annotations

import re

# Which tag is the latest is not state, and DeepSpeed copies its two scripts beside every save.
FILES = ("latest", "latest_universal", "zero_to_fp32.py", "zero_to_torch.py")

_PLACE = "that only says where the run was started and kept"
_CLOCK = "that is a time"
_CONFIG = "that is a record of the DeepSpeed config and the ranks"
_LAYOUT = "that depends on the layout"
_RELEASE = "that is the release that wrote it"

# By file: a pattern for the start of a dotted path, and the reason.
_ALWAYS = {
    "trainer_state.json": {
        "best_model_checkpoint": _PLACE,
        r"log_history\.\d+\.\w*(runtime|per_second|_time)": _CLOCK,
    },
    "training_args.bin": {
        "output_dir|logging_dir|run_name|resume_from_checkpoint|hub_model_id|hub_token": _PLACE,
        "deepspeed|deepspeed_plugin|hf_deepspeed_config": _CONFIG,
        "distributed_state|local_rank|(__cached_)?_setup_devices": _CONFIG,
    },
    "config.json": {"_name_or_path": _PLACE, "transformers_version": _RELEASE},
    "generation_config.json": {"transformers_version": _RELEASE},
    "adapter_config.json": {"peft_version": _RELEASE},
}
_AT_ANOTHER_LAYOUT = {
    "trainer_state.json": {r"train_batch_size|total_flos|log_history\.\d+\.(loss|grad_norm)": _LAYOUT},
    "training_args.bin": {
        "per_device_(train|eval)_batch_size|gradient_accumulation_steps|parallelism_config|_n_gpu": _LAYOUT,
        "average_tokens_across_devices|fsdp|fsdp_config|fsdp_plugin_args": _LAYOUT,
    },
}


def find(file: str, path: tuple[str, ...], one_layout: bool) -> tuple[str, str] | None:
    """The field that may differ, and the reason."""
    rules = _ALWAYS.get(file, {}) | ({} if one_layout else _AT_ANOTHER_LAYOUT.get(file, {}))
    for pattern, reason in rules.items():
        if match := re.match(rf"({pattern})(?=\.|$)", ".".join(path)):
            return re.sub(r"\.\d+\.", ".", match[0]), reason
    return None
