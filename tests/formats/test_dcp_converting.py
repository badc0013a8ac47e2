"""A run goes from real DeepSpeed engines to unpatched torch and back, and ends where an uninterrupted one does."""

import functools

import plain_training
import pytest
import torch
from plain_training import compiled_adams, config, import_compiled_adams, on_ranks
from saved_runs import MODEL, OTHERS, copy_of, copy_of_run, refusal, rewrite, saved, shard
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch_runs import Awkward, Run, assert_same_tensors, converted, rows_of, save, two_groups

import harness
import harness.fixes
from harness.errors import InputError
from harness.formats.dcp import storage

nightly = pytest.mark.nightly


def engine_of(stage, seed, universal=False, optimizer=torch.optim.AdamW):
    import deepspeed

    model = Awkward(seed)
    stepper = optimizer(two_groups(model))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(stepper, [1, 4], gamma=0.5)
    settings = config(stage, optimizer=None, universal=universal)
    return deepspeed.initialize(model=model, optimizer=stepper, lr_scheduler=scheduler, config=settings)[0]


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine(rows_of(engine.global_steps).chunk(engine.world_size)[engine.global_rank]))
        engine.step()


def save_at_each_stage(folder, stages, optimizer=torch.optim.AdamW):
    harness.fixes.apply(["universal"])
    for stage in stages:
        engine = engine_of(stage, 0, optimizer=optimizer)
        train(engine, 3)
        engine.save_checkpoint(folder / str(stage))


def save_with_fused_adam(folder):
    import_compiled_adams()
    from deepspeed.ops.adam import FusedAdam

    save_at_each_stage(folder, [2], FusedAdam)


def assert_ends_as_uninterrupted(tensors):
    due = Run(steps=6).tensors()
    torch.testing.assert_close({key: tensors[key] for key in due if key in tensors}, due, rtol=1e-4, atol=1e-7)


@pytest.fixture(scope="module")
def saves(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    on_ranks(session, save_at_each_stage, folder, [0, 2, 3])
    return folder


def as_torchtitan(state):
    # It loads the weights in place, and no extra state.
    weights = {name: own for name, own in state["model"].items() if torch.is_tensor(own)}
    return weights | {"optimizer": state["optim"], "lr_scheduler": state["scheduler"], "train_state": {"step": 0}}


@pytest.mark.parametrize(
    ("stage", "keys", "keyed"),
    [
        (0, None, lambda state: state),
        (2, "app", lambda state: {"app": state}),
        (3, "plain,flattened", lambda state: state),
        (3, "torchtitan", as_torchtitan),
    ],
)
def test_torch_goes_on_from_deepspeed(stage, keys, keyed, saves, tmp_path):
    output, _ = converted(saves / str(stage), tmp_path / "dcp", to="dcp", keys=keys)
    resumed = Run(seed=1).load(output, keyed, flattened=stage == 3)
    assert keys == "torchtitan" or resumed.model.note == {"seed": 0}
    assert_ends_as_uninterrupted(resumed.train(3).tensors())


def test_a_universal_checkpoint_gives_the_same_dcp(saves, tmp_path):
    universal = harness.convert(saves / "3", tmp_path / "universal")
    assert_ends_as_uninterrupted(
        Run(seed=1).load(harness.convert(universal, tmp_path / "dcp", to="dcp")).train(3).tensors()
    )


@nightly
def test_torchs_adamw_goes_on_from_fused_adam(session, tmp_path):
    session.prepare(compiled_adams())
    on_ranks(session, save_with_fused_adam, tmp_path)
    output, warned = converted(tmp_path / "2", tmp_path / "dcp", to="dcp")
    assert "group 0 does not say whether its decay is decoupled" in warned
    assert_ends_as_uninterrupted(Run(seed=1).load(output).train(3).tensors())


def resume_at_each_stage(folder, stages):
    harness.fixes.apply(["universal"])
    for stage in stages:
        engine = engine_of(stage, 1, universal=True)
        _, client_state = engine.load_checkpoint(folder)
        assert (engine.global_steps, engine.global_samples, client_state["epoch"]) == (3, 3 * 24, 7)
        train(engine, 3)
        engine.save_checkpoint(folder / f"zero{stage}")


@pytest.mark.parametrize("stages", [[0, 3], pytest.param([1, 2], marks=nightly)])
def test_deepspeed_goes_on_from_torch(stages, session, tmp_path):
    source = save(Run(steps=3).state() | {"epoch": 7}, tmp_path / "dcp")
    assert not converted(source, tmp_path / "moved/global_step3")[1]
    on_ranks(session, resume_at_each_stage, tmp_path / "moved", stages)
    for stage in stages:
        ended, _ = converted(tmp_path / f"moved/zero{stage}", tmp_path / f"ended{stage}", to="dcp")
        assert_ends_as_uninterrupted(harness.open_checkpoint(ended))


def resume_with_each_kernel(folder):
    import_compiled_adams()
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    harness.fixes.apply(["universal"])
    for kernel, stage in ((FusedAdam, 2), (FusedAdam, 3), (DeepSpeedCPUAdam, 2)):
        engine = engine_of(stage, 1, universal=True, optimizer=kernel)
        engine.load_checkpoint(folder)
        train(engine, 3)
        engine.save_checkpoint(folder / f"{kernel.__name__}-ended{stage}")


@nightly
def test_deepspeeds_own_adams_go_on_from_torchs(session, tmp_path):
    session.prepare(compiled_adams())
    converted(save(Run(steps=3).state(), tmp_path / "dcp"), tmp_path / "moved/global_step3")
    on_ranks(session, resume_with_each_kernel, tmp_path / "moved")
    ends = list(tmp_path.glob("moved/*-ended?"))
    assert len(ends) == 3
    for ended in ends:
        assert_ends_as_uninterrupted(harness.open_checkpoint(converted(ended, tmp_path / ended.name, to="dcp")[0]))


def resume_and_save(folder):
    harness.fixes.apply(["universal"])
    for stage in (0, 2, 3):
        engine = engine_of(stage, 1, universal=True)
        engine.load_checkpoint(folder)
        engine.save_checkpoint(folder / f"zero{stage}")


def test_bf16_states_and_a_frozen_member_of_a_group_reach_deepspeed(session, tmp_path):
    state = Run(steps=3).state()
    state["optim"]["param_groups"][0]["params"].append("frozen.weight")  # as in AdamW(model.parameters())
    for own in state["optim"]["state"].values():
        own |= {key: own[key].bfloat16() for key in ("exp_avg", "exp_avg_sq")}
    source = harness.open_checkpoint(save(state, tmp_path / "dcp"))
    converted(tmp_path / "dcp", tmp_path / "moved/global_step3")
    on_ranks(session, resume_and_save, tmp_path / "moved")
    for stage in (0, 2, 3):
        loaded = harness.open_checkpoint(converted(tmp_path / f"moved/zero{stage}", tmp_path / str(stage), to="dcp")[0])
        assert loaded["frozen.weight", "frozen"].equal(source["frozen.weight", "fp32"])
        for key in (key for key in source if key[1].startswith("exp_avg")):
            assert_same_tensors({key: loaded[key]}, {key: source[key].float()})


def with_a_buffer(seed):
    model = plain_training.Model(seed)
    model.register_buffer("kept", torch.rand(3))
    return model


def resume_without_fixes(folder):
    ended = []
    for stage in (1, 2, 3):
        engine = plain_training.initialize(config(stage, plain_training.ADAMW, universal=True), with_a_buffer(1))
        engine.load_checkpoint(folder)
        plain_training.train(engine, 2)
        ended.append(plain_training.weights(engine.module).tolist() + engine.module.kept.tolist())
    return ended


def test_stock_deepspeed_goes_on_from_torch(session, tmp_path):
    model = with_a_buffer(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(4):
        if step == 2:
            save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), tmp_path / "dcp")
        model(**plain_training.batch(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "global_steps is the optimizer's largest, 2" in converted(tmp_path / "dcp", tmp_path / "moved/universal")[1]
    due = [number for tensor in (*model.parameters(), model.kept) for number in tensor.reshape(-1).tolist()]
    assert on_ranks(session, resume_without_fixes, tmp_path / "moved") == [pytest.approx(due, abs=1e-6)] * 3


def test_a_parameter_without_elements_has_what_a_template_asks_for(tmp_path):
    model = plain_training.Model()
    model.empty = torch.nn.Parameter(torch.zeros(0, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    template = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    universal, _ = converted(save(template, tmp_path / "saved"), tmp_path / "universal")
    output = harness.convert(universal, tmp_path / "dcp", to="dcp")
    assert whole(output)["optim"]["state"].keys() == template["optim"]["state"].keys()
    assert whole(output)["model"]["empty"].shape == (0, 3)


def test_a_pipeline_gets_the_names_of_a_sequential(tmp_path):
    source = harness.open_checkpoint(saved("pipeline-zero0-fixed"))
    tied = next(name for name, _ in source if name.startswith("tied_modules."))
    written = whole(converted(saved("pipeline-zero0-fixed"), tmp_path / "dcp", to="dcp")[0])
    uses = [name for name, weight in written["model"].items() if weight.equal(source[tied, "fp32"])]
    assert all(name[0].isdigit() for name in written["model"])
    assert [name in written["optim"]["state"] for name in uses] == [True, False]
    assert "from_pretrained knows none" in converted(saved("pipeline-zero0-fixed"), tmp_path / "w", to="safetensors")[1]


def test_a_large_tensor_is_written_in_rows(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "BATCH", 14)
    run = Run(steps=2)
    output = harness.convert(save(run.state(), tmp_path / "saved"), tmp_path / "dcp", to="dcp")
    assert len(list(output.glob("*.distcp"))) > 10
    assert_same_tensors(Run(seed=1).load(output).tensors(), run.tensors())


def whole(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"), weights_only=False)


def as_fused_adams(source, **options):
    def change(content):
        inner = content["optimizer_state_dict"]["base_optimizer_state"]
        for group in inner["param_groups"]:
            kept = {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
            group.clear()
            group.update(kept | {"bias_correction": True, "step": 0} | options)
        for state in inner["state"].values():
            state["step"] = int(state["step"])

    for file in source.glob(shard("*")):
        rewrite(file, change)
    return source


@pytest.mark.parametrize(("kind", "mode", "is_decoupled"), [("AdamW", False, True), ("Adam", False, False)])
def test_a_kernels_groups_get_torchs_options(kind, mode, is_decoupled, tmp_path):
    source = as_fused_adams(copy_of("zero2", tmp_path))
    optimizer = {"type": kind, "params": {"adam_w_mode": mode}}
    for file in source.iterdir():
        rewrite(file, lambda content: content["ds_config"].update(optimizer=optimizer))
    output, warned = converted(source, tmp_path / "dcp", to="dcp")
    written = whole(output)["optim"]
    assert ("decay is L2" in warned) == bool(warned) == (not is_decoupled)
    assert written["param_groups"][0].keys() >= Run().optimizers[0].defaults.keys()
    assert written["param_groups"][0]["decoupled_weight_decay"] == is_decoupled
    assert {state["step"].dtype for state in written["state"].values()} == {torch.float32}
    assert harness.diff(source, output).passed


def test_muon_gets_each_engines_options(tmp_path):
    there = harness.convert(saved("zero2-muon"), tmp_path / "dcp", to="dcp")
    defaults = torch.optim.Muon([torch.zeros(2, 2)]).defaults
    muons = whole(there)["optim"]["param_groups"][0]
    assert {key: muons[key] for key in defaults.keys() - {"lr", "weight_decay"}}.items() <= defaults.items()

    run = Run(steps=1, optimizers=lambda groups: [torch.optim.Muon(groups[:1]), torch.optim.AdamW(groups[1:])])
    back, _ = converted(save(run.state(), tmp_path / "torch"), tmp_path / "universal")
    assert [group["use_muon"] for group in harness.open_checkpoint(back).groups] == [True, False]
    run.optimizers[0].param_groups[0]["adjust_lr_fn"] = "match_rms_adamw"
    assert "adjust_lr_fn='match_rms_adamw'" in refusal(save(run.state(), tmp_path / "other/saved"))


def test_what_the_other_engine_cannot_do_is_refused(tmp_path):
    assert "bias_correction=False" in refusal(
        as_fused_adams(copy_of("zero2", tmp_path), bias_correction=False), to="dcp"
    )
    factored = Run(steps=1, optimizers=lambda groups: [torch.optim.Adafactor(groups)])
    assert "'row_var' of embed.weight" in refusal(save(factored.state(), tmp_path / "factored"))
    assert "each rank's partition" in refusal(copy_of_run("zero2-lamb", tmp_path), to="dcp")


def test_a_momentum_that_holds_the_loss_scale_is_refused(tmp_path):
    source = copy_of("zero2-muon", tmp_path)
    for file in source.glob(shard("*")):
        rewrite(file, lambda content: setattr(content["optimizer_state_dict"]["loss_scaler"], "cur_scale", 512))
    assert "keeps the loss scale in its momentum" in refusal(source, to="dcp")


@pytest.mark.parametrize("change", [lambda own: own["gain"]["step"].sub_(1), lambda own: own.pop("gain")])
def test_uneven_states_cross_as_they_are_and_are_named(change, tmp_path):
    state = Run(steps=3).state()
    change(state["optim"]["state"])
    source = save(state, tmp_path / "dcp")
    output, warned = converted(source, tmp_path / "universal")
    assert "not those of the rest of group 1" in warned
    assert_same_tensors(harness.open_checkpoint(output), harness.open_checkpoint(source))


def test_a_lambda_scheduler_gets_back_what_dcp_loses(tmp_path):
    run = Run(steps=2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], functools.partial(max, 1))
    output = harness.convert(save(run.state() | {"scheduler": scheduler}, tmp_path / "dcp"), tmp_path / "universal")
    assert torch.load(output / MODEL, weights_only=False)["lr_scheduler"] == scheduler.state_dict()


def test_trainers_checkpoint_keeps_trainers_files(tmp_path):
    output, warned = converted(OTHERS / "trainer-zero2/global_step3", tmp_path / "moved", to="dcp")
    assert not warned
    assert {path.name for path in output.iterdir()} == {
        *("pytorch_model_fsdp_0", "optimizer_0", "scheduler.pt", "trainer_state.json", "training_args.bin"),
        *("config.json", "generation_config.json", "rng_state_0.pth", "rng_state_1.pth", ".roundtrip.jsonl"),
    }
    full = harness.convert(output, tmp_path / "full", to="dcp", keys="trainer-full")
    weights = torch.load(full / "pytorch_model_fsdp.bin", weights_only=True)
    assert_same_tensors(weights, whole(output / "pytorch_model_fsdp_0")["model"])


def test_trainer_is_not_left_without_the_file_that_makes_it_load_the_optimizer(tmp_path):
    source = copy_of_run("trainer-zero2", tmp_path)
    (source / "scheduler.pt").unlink()
    rewrite(source / "global_step3" / MODEL, lambda content: content.update(lr_scheduler=None))
    assert "Trainer would then load no optimizer" in refusal(source, to="dcp")
    rewrite(source / "global_step3" / MODEL, lambda content: content.update(lr_scheduler={"last_batch_iteration": 2}))
    output, warned = converted(source, tmp_path / "moved", to="dcp")
    assert "has no twin in torch" in warned
    assert torch.load(output / "scheduler.pt", weights_only=True)["last_epoch"] == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "onnx"}, "'onnx' is none of"),
        ({"keys": "app"}, "only a conversion to dcp"),
        ({"to": "dcp", "dtype": "bf16"}, "only a conversion to safetensors"),
        ({"to": "dcp", "keys": "megatron"}, "'megatron' is not understood"),
        ({"to": "dcp", "keys": "trainer,flattened"}, "fixes its own keys"),
        ({"to": "dcp", "keys": "optimizer=a+b+c"}, "it names 3 optimizers"),
        ({"to": "safetensors", "dtype": "int8"}, "'int8' is none of"),
        ({"to": "safetensors", "max_shard_size": "0"}, "is no size"),
    ],
)
def test_bad_options(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        harness.convert(saved("zero2"), tmp_path / "output", **options)
    assert not list(tmp_path.iterdir())
