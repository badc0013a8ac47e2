"""`--to safetensors`, judged by the safetensors library and by `from_pretrained`."""

import json

import pytest
import torch
from plain_training import config, on_ranks
from safetensors.torch import load_file, save_file
from saved_runs import OTHERS, command, copy_of, live_state, refusal, saved, shard  # noqa: F401
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_runs import Run, assert_same_tensors, converted, save

import harness
import harness.fixes
from harness.errors import CheckpointError

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 11}
EXPERTS = {
    "mixtral": {"intermediate_size": 6, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 6, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
    "qwen2_moe": {"moe_intermediate_size": 6, "num_experts": 4, "shared_expert_intermediate_size": 4},
}
TOKENS = torch.arange(40).view(4, 10) * 7 % 11


@pytest.mark.parametrize(
    "run", ["zero0", "zero0-awkward-bf16", "zero2-tp", "zero3", "0.19.9/zero3-awkward", "0.18.2/zero2-awkward-bf16"]
)
def test_the_weights_are_the_live_engines(run, tmp_path):
    live = live_state(run)
    due = {name: live[name, state] for name, state in live.values if state in ("fp32", "frozen", "buffer")}
    for source in (saved(run), harness.convert(saved(run), tmp_path / "universal")):
        output, _ = converted(source, tmp_path / "weights", to="safetensors")
        found = {name: own for name, own in load_file(output / "model.safetensors").items() if own.numel()}
        tensors = {name: own for name, own in due.items() if torch.is_tensor(own) and own.numel()}
        torch.testing.assert_close(found, tensors, rtol=0, atol=0, check_dtype=False)


def pretrained(folder, **options):
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


@pytest.mark.parametrize("through", [None, "dcp"])
def test_from_pretrained_loads_trainers_checkpoint_in_several_files(through, tmp_path, command):  # noqa: F811
    source = OTHERS / "trainer-zero2"
    start = harness.convert(source, tmp_path / through, to=through) if through else source
    status, _ = command("convert", start, tmp_path / "model", "--to", "safetensors", "--max-shard-size", "0.3KB")
    assert status == 0
    assert len(list((tmp_path / "model").glob("model-0*.safetensors"))) > 1
    model = pretrained(tmp_path / "model")
    assert_same_tensors(model.state_dict(), pretrained(source).state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("run", ["lora-zero2", "lora-zero3"])
def test_an_adapter_is_written_as_peft_writes_it(run, tmp_path):
    output, _ = converted(OTHERS / run, tmp_path / "adapter", to="safetensors")
    assert_same_tensors(*(load_file(own / "adapter_model.safetensors") for own in (output, OTHERS / run)))
    assert (output / "adapter_config.json").is_file()
    assert not (output / "model.safetensors").exists()


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    weights = {f"module.{name}": own for name, own in torch.nn.Linear(2, 2).state_dict().items()}
    output = harness.convert(save({"model": weights}, tmp_path / "ddp"), tmp_path / "a", to="safetensors")
    assert set(load_file(output / "model.safetensors")) == {"weight", "bias"}
    output, _ = converted(OTHERS / "zero3-wrapped", tmp_path / "b", to="safetensors")
    assert any("_checkpoint_wrapped_module" in name for name, _ in harness.open_checkpoint(OTHERS / "zero3-wrapped"))
    assert not any("_checkpoint_wrapped_module" in name for name in load_file(output / "model.safetensors"))


def test_a_dtype_rounds_the_weights_and_refuses_an_overflow(tmp_path):
    run = Run(steps=1)
    output, warned = converted(
        save(run.state(), tmp_path / "dcp"), tmp_path / "a", to="safetensors", dtype=torch.bfloat16
    )
    tensors = {name: own for name, own in run.model.state_dict().items() if torch.is_tensor(own)}
    due = {name: own.bfloat16() if own.is_floating_point() else own for name, own in tensors.items()}
    assert_same_tensors(load_file(output / "model.safetensors"), due)
    assert "_extra_state.seed is left out" in warned
    run.model.embed.bias.data[0] = 1e6
    assert "embed.bias has a value that is too large" in refusal(
        save(run.state(), tmp_path / "large"), to="safetensors", dtype="fp16"
    )


def test_the_optimizer_crosses_on_request_and_comes_back(tmp_path):
    run = Run(steps=3)
    output, _ = converted(save(run.state(), tmp_path / "dcp"), tmp_path / "all", to="safetensors", with_optimizer=True)
    assert load_file(output / "optimizer.safetensors")["embed.bias.exp_avg"].equal(
        run.tensors()["embed.bias", "exp_avg"]
    )
    assert_same_tensors(harness.open_checkpoint(output), run.tensors())
    again = harness.open_checkpoint(harness.convert(output, tmp_path / "again", to="dcp"))
    original = harness.open_checkpoint(tmp_path / "dcp")
    assert (again.groups, again.scheduler, again.step) == (original.groups, original.scheduler, 3)


@pytest.mark.parametrize(("value", "is_named"), [(torch.bfloat16, True), (torch.tensor(0.5), True), ((1, 0.5), False)])
def test_an_option_that_changes_its_type_is_named(tmp_path, value, is_named):
    state = Run(steps=1).state()
    state["optim"]["param_groups"][0]["unusual"] = value
    _, warned = converted(save(state, tmp_path / "dcp"), tmp_path / "all", to="safetensors", with_optimizer=True)
    assert ("unusual: JSON has no such type" in warned) == is_named


@pytest.mark.parametrize("run", ["zero2", "zero3", "zero2-tp"])
def test_a_damaged_weight_is_refused_though_only_the_weights_are_checked(run, tmp_path):
    source = copy_of(run, tmp_path)
    content, live = (source / shard(0)).read_bytes(), live_state(run)
    starts = (live[key].reshape(-1)[:2].numpy().tobytes() for key in live.values if key[1] == "fp32")
    start = next(start for start in starts if start in content)
    (source / shard(0)).write_bytes(content.replace(start, bytes([start[0] ^ 1]) + start[1:]))
    assert "fails its CRC" in refusal(source, to="safetensors", strict=False)
    with pytest.raises(CheckpointError, match="fails its CRC"):
        dict(harness.open_checkpoint(source, strict=False))


def test_anyones_files_are_read(tmp_path):
    weights = {"a.weight": torch.rand(2, 3).bfloat16(), "a.count": torch.tensor(4)}
    save_file(weights, file := tmp_path / "model.safetensors")
    due = {("a.weight", "fp32"): weights["a.weight"], ("a.count", "frozen"): weights["a.count"]}
    for path in (file, tmp_path):
        assert_same_tensors(harness.open_checkpoint(path), due)
    file.rename(tmp_path / "part.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.count": "part.safetensors"}}))
    with pytest.raises(CheckpointError, match=r"disagree on whether it holds a\.weight"):
        harness.open_checkpoint(tmp_path)
    file.write_bytes((tmp_path / "part.safetensors").read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        harness.open_checkpoint(file)


def model_with_experts(kind, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    settings = AutoConfig.for_model(kind, initializer_range=0.5, **SIZES, **EXPERTS[kind])
    return AutoModelForCausalLM.from_config(settings, experts_implementation="eager")


def save_with_autoep(folder, kind, stage):
    import deepspeed

    harness.fixes.apply()
    experts = {"enabled": True, "autoep_size": 2, "preset_model": kind.replace("2", "3"), "use_grouped_mm": False}
    adamw = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.0, "torch_adam": True}}
    engine = deepspeed.initialize(model=model_with_experts(kind), config=config(stage, adamw, expert_parallel=experts))[
        0
    ]
    tokens = TOKENS.chunk(2)[engine.global_rank]
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder)


@pytest.mark.nightly
@pytest.mark.parametrize(("kind", "stage"), [("mixtral", 2), ("qwen3_moe", 3), ("mixtral", 0)])
def test_autoeps_experts_get_their_own_names_back(kind, stage, session, tmp_path):
    on_ranks(session, save_with_autoep, tmp_path / "saved", kind, stage)
    plain, resumed = model_with_experts(kind), model_with_experts(kind, seed=1)
    optimizer, fresh = (
        torch.optim.AdamW(own.parameters(), 0.01, eps=1e-4, weight_decay=0.0) for own in (plain, resumed)
    )
    plain(input_ids=TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    for source in (tmp_path / "saved", harness.convert(tmp_path / "saved", tmp_path / "moved/universal")):
        output, warned = converted(source, tmp_path / f"{source.name}-model", to="safetensors")
        assert not warned
        plain.config.save_pretrained(output)
        torch.testing.assert_close(pretrained(output).state_dict(), plain.state_dict())

    weights, states = get_state_dict(resumed, fresh)
    output = harness.convert(tmp_path / "saved", tmp_path / "dcp", to="dcp")
    torch.distributed.checkpoint.load({"model": weights, "optim": states}, checkpoint_id=output, no_dist=True)
    set_state_dict(resumed, fresh, model_state_dict=weights, optim_state_dict=states)
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])
    assert len(harness.open_checkpoint(output).groups) == 1


@pytest.mark.nightly
def test_autoeps_other_layers_are_refused_by_name(session, tmp_path):
    on_ranks(session, save_with_autoep, tmp_path / "saved", "qwen2_moe", 2)
    for target in ("safetensors", "dcp"):
        assert "with model.layers.0.mlp.shared_experts" in refusal(tmp_path / "saved", to=target)
