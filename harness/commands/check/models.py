"""The small models that a check can train."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import ScenarioError
from harness.scenario.parallelism import AUTOEP_MODELS
from harness.scenario.source import parse_yaml
from harness.scenario.vocabulary import canonical, unknown

ModelChoice = str | dict[str, Any]  # a name, or a scenario's `model`

_OF_AUTOEP = ["model.layers.*_proj.weight", "*.experts.w?", "*.router.gate.weight"]
# The matrices that a config with Muon gives to Muon: all but the embedding and the output layer.
_HIDDEN_MATRICES: dict[str, str | list[str]] = {
    "transformer": "layers.*_proj.weight",
    "mlp": "matrices",
    "llama": "model.layers.*_proj.weight",
    "gpt2": "transformer.h.*.c_*.weight",
    "moe": "matrices",
    "mixtral": _OF_AUTOEP,
    "qwen3_moe": _OF_AUTOEP,
}
_LAYERS = 2  # so that a layer's matrices and vectors meet in one rank's partition, as in a real model
# Below the gradient's norm, so that it fires; above half of it, or a halved gradient would be clipped to the same.
_CLIP_AT_WIDTH_32 = 0.7
_CLIP_FOR_ANY_MODEL = 0.05


@dataclass
class SmallModel:
    keys: dict[str, Any]  # the scenario's `model`
    matrices: str | list[str]
    clip: float


def parse_model(text: str) -> ModelChoice:
    """A name, or the mapping of a scenario's `model` key. Raises ValueError."""
    if not text.lstrip().startswith("{"):
        if name := canonical(text, _HIDDEN_MATRICES):
            return name
        raise ValueError(f"{unknown('model', text, _HIDDEN_MATRICES)}; or a scenario's mapping, in braces")
    try:
        return dict(parse_yaml(Path("mapping"), text).data)
    except (ScenarioError, TypeError) as error:
        raise ValueError(str(error)) from None


def family_of(chosen: ModelChoice) -> str:
    if isinstance(chosen, str):
        return chosen
    return str(chosen["config"].get("model_type") if isinstance(chosen.get("config"), dict) else chosen.get("type"))


def small_model(chosen: ModelChoice, phases: list[dict[str, Any]], with_autoep: bool) -> SmallModel:
    family = family_of(chosen)
    has_other_names = family in AUTOEP_MODELS and not with_autoep
    matrices = "matrices" if has_other_names else _HIDDEN_MATRICES.get(family, "matrices")
    if isinstance(chosen, dict):
        return SmallModel(chosen, matrices, _CLIP_FOR_ANY_MODEL)
    kv_heads = math.lcm(2, *(phase["tp"] for phase in phases))
    experts = math.lcm(4, *(phase.get("ep", 1) for phase in phases))
    heads, hidden = 2 * kv_heads, 16 * kv_heads
    attention = {"heads": heads, "kv_heads": kv_heads}
    tokens = {"vocab_size": 47, "bos_token_id": 0, "eos_token_id": 1}
    llama = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": _LAYERS}
    llama |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    gpt2 = {"n_embd": hidden, "n_layer": _LAYERS, "n_head": heads, "n_positions": 16}
    mixtral = {"num_local_experts": experts}
    qwen3_moe = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": hidden, "head_dim": 8}
    models: dict[str, dict[str, Any]] = {
        "transformer": {"type": "transformer", "hidden": hidden, "layers": _LAYERS} | attention,
        "mlp": {"type": "mlp"},
        "llama": {"type": "hf", "config": {"model_type": "llama"} | llama | tokens},
        "gpt2": {"type": "hf", "config": {"model_type": "gpt2"} | gpt2 | tokens},
        "moe": {"type": "moe", "experts": experts},
        "mixtral": {"type": "hf", "config": {"model_type": "mixtral"} | llama | mixtral | tokens},
        "qwen3_moe": {"type": "hf", "config": {"model_type": "qwen3_moe"} | llama | qwen3_moe | tokens},
    }
    return SmallModel(models[chosen], matrices, round(_CLIP_AT_WIDTH_32 * math.sqrt(hidden / 32), 2))
