"""Built-in models, and their optimizer groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from harness.strategies.drawing import Draw, choice, sometimes

_DECAY = choice([0.0, 0.1])
_BETAS = choice([[0.9, 0.999], [0.8, 0.95], [0.0, 0.5]])
_OPTIONS: dict[str, dict[str, st.SearchStrategy[Any]]] = {
    "adamw": {"betas": _BETAS, "weight_decay": _DECAY, "eps": choice([1e-8, 1e-4])},
    "adam": {"betas": _BETAS, "weight_decay": _DECAY, "amsgrad": st.booleans()},
    "sgd": {"momentum": choice([0.0, 0.9]), "weight_decay": _DECAY, "dampening": choice([0.0, 0.5])},
    "adagrad": {
        "lr_decay": choice([0.0, 0.1]),
        "weight_decay": _DECAY,
        "initial_accumulator_value": choice([0.0, 0.1]),
    },
    "rmsprop": {"momentum": choice([0.0, 0.5]), "centered": st.booleans(), "weight_decay": _DECAY},
    "nadam": {"betas": _BETAS, "weight_decay": _DECAY, "decoupled_weight_decay": st.booleans()},
    "radam": {"betas": _BETAS, "weight_decay": _DECAY},
    "adamax": {"betas": _BETAS, "weight_decay": _DECAY},
    "adadelta": {"rho": choice([0.9, 0.5]), "weight_decay": _DECAY},
    "asgd": {"t0": choice([1e6, 1.0]), "weight_decay": _DECAY},
    "rprop": {"etas": choice([[0.5, 1.2], [0.3, 1.5]])},
    "muon": {"weight_decay": _DECAY, "ns_method": choice(["gram", "standard"])},
}
MATRICES_ONLY = {"muon"}
_ELEMENTWISE = [name for name in _OPTIONS if name not in MATRICES_ONLY]
ATTENTION = ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight", "*.o_proj.weight"]
_TRANSFORMER_OTHERS = ["*attention.*.bias", "*mlp.*.bias", "*norm.*"]


@st.composite
def layouts(draw: Draw, ranks: int, tp: int) -> dict[str, Any]:
    if tp > 1:
        return with_groups(draw, *draw_transformer(draw, tp))
    return with_groups(draw, *_tensors(draw, ranks))


def with_groups(
    draw: Draw,
    model: dict[str, Any],
    is_matrix: dict[str, bool],
    empty: Sequence[str] = (),
    trained: Sequence[str] = (),
) -> dict[str, Any]:
    """`is_matrix` has globs that divide the model's parameters among them. Those in `trained` are never frozen."""
    names = draw(st.permutations([name for name in is_matrix if name not in empty]))
    # The first name stays trained and used, so that there is always a gradient.
    may_freeze = [name for name in names[1:] if name not in trained]
    frozen = [name for name in may_freeze if draw(sometimes(3))] if draw(sometimes(3)) else []
    if model["type"] == "tensors" and draw(sometimes(3)):
        model["unused"] = [name for name in names[1:] if draw(sometimes(3))]
    # Each example draws from a few types only, or nearly none would be all Adam or all one type.
    pool = draw(choice([["adamw"], ["muon", "adamw"], ["muon", "adam"], None, _ELEMENTWISE, list(_OPTIONS)]))
    pool = pool or [draw(choice(_ELEMENTWISE))]
    # By type, the options that all its groups share. ZeRO-3 refuses Muon groups that differ in their momentum.
    shared = {"muon": {"momentum": draw(choice([0.95, 0.5, 0.0]))}}
    groups: list[dict[str, Any]] = []
    for name in (name for name in names if name not in frozen):
        open_groups = [group for group in groups if is_matrix[name] or group["type"] in _ELEMENTWISE]
        if open_groups and (len(groups) >= 4 or draw(sometimes(2))):
            draw(choice(open_groups))["params"].append(name)
            continue
        kind = draw(choice([kind for kind in pool if is_matrix[name] or kind in _ELEMENTWISE]))
        options = draw(st.fixed_dictionaries({"lr": choice([1e-2, 1e-3, 1e-5])}, optional=_OPTIONS[kind]))
        groups.append({"params": [name], "type": kind, **options, **shared.get(kind, {})})
    for name in empty:
        draw(choice([group["params"] for group in groups if group["type"] in _ELEMENTWISE] + [frozen])).append(name)
    return {"model": model | ({"frozen": frozen} if frozen else {}), "optimizer": groups}


def _tensors(draw: Draw, ranks: int) -> tuple[dict[str, Any], dict[str, bool], list[str]]:
    side = st.integers(1, 9)
    on_an_edge = st.integers(1, 3).map(lambda parts: 2 * ranks * parts)  # ZeRO-1/2 gives every rank an even share
    matrices = st.tuples(side | on_an_edge, side)
    shape = st.one_of(
        st.tuples(side | on_an_edge),
        matrices,
        matrices.map(lambda sides: sides[::-1]),
        choice([(1,), (), (1, 1), (max(1, ranks - 1),), (2, 3, 2), (3, 2, 2, 2), (17, 23)]),
    )
    shapes = [list(draw(shape))]
    for _ in range(draw(st.integers(0, 6))):
        shapes.append(list(shapes[-1] if draw(sometimes(4)) else [0] if draw(sometimes(16)) else draw(shape)))
    model = {"type": "tensors", "shapes": shapes} | {key: True for key in ("tied", "buffers") if draw(sometimes(4))}
    is_matrix = {f"tensors.{index}.weight": len(shape) >= 2 for index, shape in enumerate(shapes)}
    return model, is_matrix, [name for name, shape in zip(is_matrix, shapes, strict=True) if 0 in shape]


def draw_transformer(draw: Draw, tp: int) -> tuple[dict[str, Any], dict[str, bool]]:
    heads = tp * draw(choice([1, 3, 2, 3]))
    model = {
        "type": "transformer",
        "hidden": heads * draw(st.integers(3, 5)),
        "layers": 1,
        "heads": heads,
        "kv_heads": draw(choice([count for count in range(heads, 0, -1) if heads % count == 0])),
        "vocab": draw(st.integers(11, 17)),
        "tied": draw(sometimes(3)),
    }
    matrices = [*ATTENTION, "*mlp.*.weight", "embed.weight"]
    if not model["tied"]:
        matrices.append("lm_head.weight")
    return model, dict.fromkeys(matrices, True) | dict.fromkeys(_TRANSFORMER_OTHERS, False)
