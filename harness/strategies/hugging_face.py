"""Tiny Transformers models of each task, with and without LoRA."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from harness.strategies.drawing import Draw, choice, is_installed

_SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFIGS = {
    "causal-lm": {"model_type": "llama", "vocab_size": 23, **_SIZES},
    "masked-lm": {"model_type": "bert", "vocab_size": 23, **_SIZES},
    "seq2seq": {
        "model_type": "t5",
        "vocab_size": 23,
        "d_model": 8,
        "d_ff": 12,
        "d_kv": 4,
        "num_layers": 1,
        "num_heads": 2,
    },
    "classification": {"model_type": "bert", "vocab_size": 23, "num_labels": 3, **_SIZES},
    "image-classification": {"model_type": "vit", "image_size": 8, "patch_size": 4, **_SIZES},
}


def draw_hf_layout(draw: Draw) -> dict[str, Any]:
    """The groups are Trainer's."""
    task = draw(choice(list(_CONFIGS)))
    model: dict[str, Any] = {"type": "hf", "task": task, "config": _CONFIGS[task]}
    if is_installed("peft") and draw(st.booleans()):
        model["lora"] = {"r": draw(choice([2, 1])), "init_lora_weights": draw(st.booleans())}
        if task == "image-classification":  # PEFT has no default for it
            model["lora"]["target_modules"] = "all-linear"
    decaying = {"params": ["matrices"], "type": "adamw", "lr": 1e-3, "weight_decay": 0.1}
    return {"model": model, "optimizer": [decaying, decaying | {"params": ["vectors"], "weight_decay": 0.0}]}
