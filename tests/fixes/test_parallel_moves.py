"""Experts and pipelines move with their buffers, extra states, frozen weights, groups and schedules."""

import pytest
import torch
import torch.distributed as dist
from parallel_runs import WIDTH, build, differing, held, step
from plain_training import ADAMW, config, on_ranks, warnings_of_fixes

import harness
import harness.fixes
from harness.runner.extras import has_autoep

BF16 = {"bf16": {"enabled": True}}
DATA_FIRST = {"use_data_before_expert_parallelism": True}
needs_autoep = pytest.mark.skipif(not has_autoep(), reason="AutoEP needs Transformers 5 and a recent DeepSpeed")


def move(folder, source, targets):
    """What differs after each load, directly and from a conversion; and what `diff` finds in a save from there."""
    harness.fixes.apply()
    engine = build(**source)
    step(engine)
    step(engine)
    engine.save_checkpoint(folder / "first", tag="native")
    saved, found = held(engine), {}
    if dist.get_rank() == 0:
        harness.convert(folder / "first" / "native", folder / "first" / "converted")
    dist.barrier()
    for index, target in enumerate(targets):
        for tag in ("native", "converted"):
            engine = build(seed=1, universal=tag == "converted", **target)
            with warnings_of_fixes() as warned:
                engine.load_checkpoint(str(folder / "first"), tag=tag)
            found[index, tag] = differing(saved, held(engine)) + warned
        engine.save_checkpoint(folder / str(index), tag="native")
        if dist.get_rank() == 0 and target.get("pp") != 0 != source.get("pp"):  # a Sequential has other names
            comparison = harness.diff(folder / "first" / "native", folder / str(index) / "native")
            found[index, "diff"] = list(map(str, comparison.differences))
        step(engine)
    return {key: own for key, own in found.items() if own}


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ({"zero": 2, "ep": 2, "group_size": 40}, [{"zero": 2, "ep": 2, "group_size": 40}, {"zero": 0, "ep": 1}]),
        nightly({"zero": 0, "ep": 2}, [{"zero": 0, "ep": 1}, {"zero": 1, "ep": 1, "group_size": 80}]),
        nightly({"zero": 1, "ep": 1}, [{"zero": 0, "ep": 2}, {"zero": 1, "ep": 2}]),
        ({"zero": 0, "pp": 2}, [{"zero": 0, "pp": 2, "edges": [0, 5, 7]}, {"zero": 2, "pp": 0}]),
        nightly({"zero": 1, "pp": 2}, [{"zero": 1, "pp": 2, "edges": [0, 5, 7]}, {"zero": 0, "pp": 1}]),
        nightly({"zero": 0, "pp": 0}, [{"zero": 0, "pp": 2}, {"zero": 1, "pp": 1}]),
        nightly({"zero": 0, "pp": 1, **BF16}, [{"zero": 0, "pp": 1, **BF16}, {"zero": 0, "pp": 2, **BF16}]),
    ],
)
def test_everything_crosses(session, tmp_path, source, targets):
    assert on_ranks(session, move, tmp_path, source, targets) == {}


def save(folder, layout, fixes="all"):
    harness.fixes.apply(fixes)
    engine = build(**layout)
    step(engine)
    engine.save_checkpoint(folder, tag="native")
    return held(engine)


def load(folder, layout):
    harness.fixes.apply()
    engine = build(seed=1, **layout)
    engine.load_checkpoint(str(folder))
    return held(engine)


@pytest.mark.nightly
@pytest.mark.parametrize(("first", "second"), [(DATA_FIRST, {}), ({}, DATA_FIRST)])
def test_experts_move_between_the_two_orders_of_ranks(session, tmp_path, first, second):
    saved = on_ranks(session, save, tmp_path, {"zero": 1, "ep": 2, **first}, ranks=4)
    assert differing(saved, on_ranks(session, load, tmp_path, {"zero": 1, "ep": 2, **second}, ranks=4)) == []


@pytest.mark.nightly
@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 0, **BF16}])
def test_a_pipeline_that_stock_deepspeed_saved_moves(session, tmp_path, layout):
    """Nothing in it says which layers are tied. Stock hangs where the stages' groups differ, so there is one."""
    saved = on_ranks(session, save, tmp_path, {"pp": 1, **layout}, "none")
    assert differing(saved, on_ranks(session, load, tmp_path, layout | {"zero": 1, "pp": 0})) == []


def load_into_stock(folder):
    save(folder, {"zero": 1, "ep": 1, "kind": torch.optim.AdamW})  # the only one whose states it knows
    if dist.get_rank() == 0:
        harness.convert(folder / "native", folder / "converted")
    dist.barrier()
    harness.fixes.revert()
    with pytest.raises(FileNotFoundError, match=r"deepspeed_experts\.0\.weight"):
        build(1, ep=2, kind=torch.optim.AdamW, universal=True).load_checkpoint(str(folder))


@pytest.mark.nightly
def test_the_stock_loader_cannot_take_our_experts_for_a_ranks_own(session, tmp_path):
    on_ranks(session, load_into_stock, tmp_path)


def refusal_of_a_new_buffer(folder):
    save(folder, {"zero": 0, "pp": 0})
    engine = build(0, pp=2)
    if engine.is_last_stage():
        engine.module.get_submodule("4").register_buffer("new", torch.zeros(1))
    with pytest.raises(harness.CheckpointError) as raised:
        engine.load_checkpoint(str(folder))
    return str(raised.value)


def test_the_first_stage_raises_what_only_the_last_one_finds(session, tmp_path):
    assert "it has nothing for 4.new" in on_ranks(session, refusal_of_a_new_buffer, tmp_path)


_SMALL = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "vocab_size": 12}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
WITH_SHARED_EXPERTS = {
    "qwen2_moe": _SMALL | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "deepseek_v3": _SMALL
    | _LATENT
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
}


def autoep(model_type, zero, ep, universal=False):
    import deepspeed
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(zero)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **WITH_SHARED_EXPERTS[model_type]))
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:
            buffer.uniform_(0, 0.01)
    settings = config(zero, ADAMW, universal=universal, expert_parallel={"enabled": True, "autoep_size": ep})
    return deepspeed.initialize(model=model, config=settings)[0]


def move_shared_experts(folder, model_type):
    harness.fixes.apply()
    engine, tokens = autoep(model_type, zero=2, ep=2), torch.arange(12).view(2, 6).roll(dist.get_rank())
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    saved = harness.snapshot(engine)
    for zero, ep, is_converted in ((3, 1, True), (0, 2, False), (1, 1, False)):
        engine.save_checkpoint(folder / str(zero), tag="native")
        if is_converted and dist.get_rank() == 0:
            harness.convert(folder / str(zero) / "native", folder / str(zero) / "converted")
        dist.barrier()
        engine = autoep(model_type, zero, ep, is_converted)
        engine.load_checkpoint(str(folder / str(zero)), tag="converted" if is_converted else "native")
        harness.assert_same_state(saved, harness.snapshot(engine))


@pytest.mark.nightly
@needs_autoep
@pytest.mark.parametrize("model_type", WITH_SHARED_EXPERTS)
def test_shared_experts_and_a_routers_bias_move(session, tmp_path, model_type):
    on_ranks(session, move_shared_experts, tmp_path, model_type)


def warnings_of_an_unknown_engine(folder):
    """By its EP degree."""
    harness.fixes.apply()
    autoep("qwen2_moe", zero=1, ep=2).save_checkpoint(folder)
    found = {}
    for ep in (2, 1):
        engine = autoep("qwen2_moe", zero=1, ep=ep)
        engine.__class__ = type("Own", (type(engine),), {})
        with warnings_of_fixes() as found[ep]:
            engine.load_checkpoint(str(folder))
    return found


@pytest.mark.nightly
@needs_autoep
def test_another_ep_degree_that_is_left_to_deepspeed_gets_a_warning(session, tmp_path):
    found = on_ranks(session, warnings_of_an_unknown_engine, tmp_path)
    assert found[2] == []
    assert "direct: it does not cover the class" in found[1][0]


def save_two_mixtures(folder, zero, counts, degrees):
    import deepspeed
    from deepspeed.moe.layer import MoE

    class Layer(MoE):
        def forward(self, stream):
            return super().forward(stream)[0]

    harness.fixes.apply()
    layers = [Layer(WIDTH, torch.nn.Linear(WIDTH, WIDTH), *own) for own in zip(counts, degrees, strict=True)]
    model = torch.nn.Sequential(*layers)
    groups = [{"name": "all", "params": list(model.parameters())}]
    engine = deepspeed.initialize(model=model, config=config(zero, ADAMW), model_parameters=groups)[0]
    step(engine)
    engine.save_checkpoint(folder, tag="native")


@pytest.mark.nightly
@pytest.mark.parametrize("zero", [0, 2])
def test_layers_may_differ_in_their_experts_and_not_in_their_degrees(session, tmp_path, zero):
    on_ranks(session, save_two_mixtures, tmp_path / "one", zero, (2, 4), (2, 2))
    converted = harness.convert(tmp_path / "one/native", tmp_path / "one/converted")
    assert harness.diff(tmp_path / "one/native", converted).passed
    for counts in ((1, 4), (4, 4)):
        on_ranks(session, save_two_mixtures, folder := tmp_path / str(counts[0]), zero, counts, (1, 2))
        with pytest.raises(harness.CheckpointError, match="experts of several EP degrees"):
            harness.convert(folder / "native", folder / "converted")
        assert not (folder / "converted").exists()
