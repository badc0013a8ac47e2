"""Scenarios with experts, and with pipelines."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from harness.runner.extras import has_autoep
from harness.strategies.drawing import Draw, choice, sometimes
from harness.strategies.groups import MATRICES_ONLY, draw_transformer, with_groups
from harness.strategies.phases import draw_dp, draw_phases, draw_zero_phase, phase_at
from harness.strategies.whole import completed

_NEEDED_BY_EXPERTS = ("reduce_scatter", "contiguous_gradients")
# Each glob says whether it matches matrices.
_MOE_EXPERTS = {"*_experts.*.up_proj.weight": True, "*_experts.*.down_proj.weight": True, "*_experts.*.bias": False}
_MOE_OTHERS = {"*.gate.wg.weight": True, "first.weight": True, "last.weight": True}
_MOE_OTHERS |= {"first.bias": False, "last.bias": False, "*.norm.*": False}
_AUTOEP_EXPERTS = {"*.experts.w[13]": True, "*.experts.w2": True}
_AUTOEP_OTHERS = {"*.router.gate.weight": True, "*.self_attn.?_proj.weight": True, "*norm.weight": False}
_AUTOEP_OTHERS |= {"*.embed_tokens.weight": True, "lm_head.weight": True}
_HF_SIZES = {"vocab_size": 23, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}


@st.composite
def expert_scenarios(draw: Draw, precision: str, max_ranks: int) -> dict[str, Any]:
    experts = draw(choice([4, 2, 6, 4, 12]))
    is_autoep = draw(sometimes(3)) and has_autoep()
    if is_autoep:
        model, of_experts, others = _autoep_model(draw, experts), _AUTOEP_EXPERTS, _AUTOEP_OTHERS
    else:
        model, of_experts, others = _moe_model(draw, experts), _MOE_EXPERTS, _MOE_OTHERS

    def draw_phase() -> dict[str, Any]:
        ep = draw(choice([ep for ep in (2, 1, 2, 3, 4) if experts % ep == 0 and ep <= max_ranks]))
        zero = draw(choice([2, 1, 0, 3] if is_autoep else [2, 1, 0]))
        layout = {"zero": zero, "dp": draw_dp(draw, max_ranks, multiple_of=ep), "ep": ep}
        phase = phase_at(draw, layout, precision, left_alone=_NEEDED_BY_EXPERTS)
        if is_autoep and ep == 1:  # or a scenario that never spreads its experts would not use AutoEP
            phase["deepspeed"] = phase.get("deepspeed", {}) | {"expert_parallel": {"enabled": True}}
        return phase

    scenario = with_groups(draw, model, of_experts | others, trained=list(of_experts)[:1])
    scenario |= {"phases": draw_phases(draw, draw_phase), "precision": precision}
    return completed(draw, scenario, rates_by_group=False)


def _moe_model(draw: Draw, experts: int) -> dict[str, Any]:
    top_k = draw(choice([k for k in (2, 1, 3) if k <= experts]))
    sizes = {"layers": draw(choice([1, 1, 2])), "hidden": draw(st.integers(3, 11))}
    return {"type": "moe", "experts": experts, "top_k": top_k, **sizes}


def _autoep_model(draw: Draw, experts: int) -> dict[str, Any]:
    width = draw(choice([8, 16]))
    mixtral = {"model_type": "mixtral", "num_local_experts": experts, "intermediate_size": width}
    qwen = {"model_type": "qwen3_moe", "num_experts": experts, "moe_intermediate_size": width, "head_dim": 4}
    config = draw(choice([mixtral, qwen | {"norm_topk_prob": True}, qwen]))
    layers = {"num_hidden_layers": draw(choice([1, 1, 2])), "num_experts_per_tok": 2}
    return {"type": "hf", "config": config | _HF_SIZES | layers}


@st.composite
def pipeline_scenarios(draw: Draw, precision: str, max_ranks: int) -> dict[str, Any]:
    model, is_matrix, layers = _mlp(draw) if draw(st.booleans()) else _transformer(draw)
    scenario = with_groups(draw, model, is_matrix)
    has_muon = any(group["type"] in MATRICES_ONLY for group in scenario["optimizer"])
    degrees = [pp for pp in (2, 3, 2, 4) if pp <= min(layers, max_ranks)]

    def draw_pipeline() -> dict[str, Any]:
        pp = draw(choice(degrees))
        zero = 1 if has_muon and precision == "bf16" else draw(choice([1, 0]))  # DeepSpeed refuses the other
        return phase_at(draw, {"zero": zero, "dp": draw_dp(draw, max_ranks // pp), "pp": pp}, precision)

    def draw_phase() -> dict[str, Any]:
        return draw_zero_phase(draw, 1, max_ranks, precision) if draw(sometimes(4)) else draw_pipeline()

    phases = draw_phases(draw, draw_phase)
    if not any("pp" in phase for phase in phases):
        phases = [*phases[:-1], draw_pipeline() | {"resume": "direct"}]
    return completed(draw, scenario | {"phases": phases, "precision": precision}, rates_by_group=False)


def _mlp(draw: Draw) -> tuple[dict[str, Any], dict[str, bool], int]:
    """The model, its globs and its number of layers."""
    sizes = draw(st.lists(st.integers(3, 9), min_size=3, max_size=4))
    linears = range(len(sizes) - 1)
    globs = {f"layers.{n}.weight": True for n in linears} | {"layers.*.bias": False, "norms.*": False}
    return {"type": "mlp", "sizes": sizes}, globs, 2 * len(linears) - 1


def _transformer(draw: Draw) -> tuple[dict[str, Any], dict[str, bool], int]:
    model, globs = draw_transformer(draw, 1)
    blocks = draw(choice([1, 2]))
    return model | {"layers": blocks}, globs, blocks + 3
