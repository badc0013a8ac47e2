"""Loading DeepSpeed's own checkpoint at another layout, as a plain training script does it."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from plain_training import ADAMW, Model, config, initialize, on_ranks, train, warnings_of_fixes, weights
from torch import nn

import harness.fixes

WARMUP = {"type": "WarmupCosineLR", "params": {"total_num_steps": 10, "warmup_num_steps": 2}}


def build(stage, model=None, fixes="all", **settings):
    harness.fixes.apply(fixes)
    return initialize(config(stage, **{"optimizer": ADAMW, "scheduler": WARMUP} | settings), model or Model(seed=1))


def save(folder, stage=2, fixes="all", steps=3, tag=None, **settings):
    engine = build(stage, Model(), fixes, **settings)
    train(engine, steps)
    engine.save_checkpoint(folder, tag, client_state={"epoch": 3, "seen": torch.arange(4)})
    return harness.snapshot(engine)


@pytest.fixture(scope="module")
def saved(session, tmp_path_factory):
    """By stock DeepSpeed at ZeRO-2 on two ranks, under a name that is a glob pattern."""
    folder = tmp_path_factory.mktemp("saved") / "run [1]"
    return folder, on_ranks(session, save, folder, fixes="none")


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def resume(folder, stage, *arguments, fixes="all", settings=None, **keywords):
    engine = build(stage, fixes=fixes, **settings or {})
    with warnings_of_fixes() as warned:
        path, client_state = engine.load_checkpoint(folder, *arguments, **keywords)
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    assert mapped == []
    return harness.snapshot(engine), path, client_state, warned


@pytest.mark.parametrize(("stage", "fixes"), [(0, "all"), (3, "direct")])
def test_a_resume_restores_everything_and_writes_nothing(session, saved, stage, fixes):
    before = sorted(saved[0].rglob("*"))
    state, path, client_state, warned = on_ranks(session, resume, saved[0], stage, fixes=fixes, ranks=3)
    harness.assert_same_state(saved[1], state)
    assert (Path(path).parent.name, warned) == ("global_step3", [])
    assert (client_state["epoch"], client_state["seen"].tolist()) == (3, [0, 1, 2, 3])
    assert not {"optimizer", "optim_roundtrip", "module", "lr_scheduler"} & set(client_state)
    assert sorted(saved[0].rglob("*")) == before


def loads_by_option(folder, stage, settings):
    options = [(True, False), (True, True, False), (True, True, True, True)]
    fresh = harness.snapshot(build(stage, **settings))
    return fresh, [resume(folder, stage, None, *own, settings=settings)[0] for own in options]


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("route", ["direct", pytest.param("universal", marks=pytest.mark.nightly)])
def test_what_was_asked_not_to_be_loaded_is_not(session, tmp_path, stage, route):
    half = {"bf16": {"enabled": True}}
    state = on_ranks(session, save, tmp_path, 3, ranks=2, **half)
    if route == "universal":
        harness.convert(tmp_path, tmp_path / "converted")
    settings = half | {"universal": route == "universal"}
    fresh, (no_states, no_schedule, module) = on_ranks(session, loads_by_option, tmp_path, stage, settings, ranks=1)
    moment, position = ("first.weight", "exp_avg"), ("<scheduler>", "last_batch_iteration")
    for loaded, sources in [(no_states, (fresh, state)), (no_schedule, (state, fresh)), (module, (fresh, fresh))]:
        assert repr(loaded.get(moment)) == repr(sources[0].get(moment))
        assert loaded[position] == sources[1][position]
        assert torch.equal(loaded["first.weight", "working"], state["first.weight", "working"])
        assert torch.equal(loaded["first.weight", "fp32"].bfloat16(), state["first.weight", "working"])
    assert [own["<engine>", "global_steps"] for own in (no_states, no_schedule, module)] == [3, 3, 0]
    assert torch.equal(no_states["first.weight", "fp32"], state["first.weight", "fp32"])


def loaders_used(folder, loads):
    from harness.fixes.universal.loader import Loader

    used, load = [], Loader.load
    Loader.load = lambda loader: used.__setitem__(-1, "ours") or load(loader)
    for stage, keywords in loads:
        used.append("upstream")
        resume(folder, stage, **keywords)
    return used


def test_upstream_loads_wherever_it_can(session, saved):
    weights_alone = {"load_module_only": True}
    loads = [(2, {}), (1, {}), (2, {"settings": {"universal": True}}), (3, {}), (0, {})]
    assert on_ranks(session, loaders_used, saved[0], loads) == ["upstream"] * 3 + ["ours"] * 2
    loads = [(2, weights_alone), (0, weights_alone), (3, weights_alone), (2, {})]
    assert on_ranks(session, loaders_used, saved[0], loads, ranks=1) == ["upstream"] * 2 + ["ours"] * 2


def load_on_one_rank(folder):
    engines = [(build(2), {"load_module_only": True}), (build(0), {"load_optimizer_states": False})]
    if dist.get_rank() == 0:
        for engine, keywords in engines:
            engine.load_checkpoint(folder, **keywords)
    dist.barrier()
    return [engine.module.last.bias.detach() for engine, _ in engines]


def test_one_rank_alone_may_still_load_whole_weights(session, saved):
    for bias in on_ranks(session, load_on_one_rank, saved[0], seconds=120):
        assert torch.equal(bias, saved[1]["last.bias", "fp32"])


def test_the_weights_still_load_without_the_shards(session, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy", ignore=shutil.ignore_patterns("*_optim_states.pt"))
    half = {"bf16": {"enabled": True}}
    state = on_ranks(session, resume, folder, 0, settings=half, load_optimizer_states=False, ranks=1)[0]
    assert torch.equal(state["last.bias", "working"], saved[1]["last.bias", "fp32"].bfloat16())


def restarts(folder):
    def step_after(*tag, universal=True):
        state, _, _, warned = resume(folder, 3, *tag, settings={"universal": universal})
        return state["<engine>", "global_steps"], warned

    steps = {"converted": step_after()}
    save(folder, 1, steps=5)
    steps |= {"restarted": step_after(), "no flag": step_after(universal=False)}
    steps |= {"older tag": step_after("global_step3"), "conversion": step_after("converted", universal=False)}
    (folder / "latest").unlink()
    return steps | {"only converted": step_after(universal=False)}


def test_a_restart_takes_the_newest_save_unless_it_is_given_a_tag(session, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    harness.convert(folder, folder / "converted")
    found = on_ranks(session, restarts, folder, ranks=1)
    (warning,) = found["restarted"][1]
    assert "global_step5 is loaded; to load the other, pass tag='converted'" in warning
    steps = {"converted": 3, "no flag": 5, "older tag": 3, "conversion": 3, "only converted": 3}
    assert found == {name: (step, []) for name, step in steps.items()} | {"restarted": (5, [warning])}


def load_nothing(folder):
    return build(2).load_checkpoint(folder)


def test_a_folder_without_a_save_is_still_a_fresh_start(session, tmp_path):
    assert on_ranks(session, load_nothing, tmp_path / "absent") == (None, None)


@pytest.mark.nightly
def test_one_tag_may_be_saved_again_at_each_layout(session, tmp_path):
    for steps, (stage, ranks) in enumerate([(2, 3), (3, 2), (0, 1), (1, 1)], start=1):
        state = on_ranks(session, save, tmp_path, stage, steps=steps, tag="last", ranks=ranks)
        if steps > 1:
            harness.assert_same_state(state, on_ranks(session, resume, tmp_path, 2, "last", ranks=2)[0])


def save_over_a_conversion(folder):
    save(folder, 0)
    harness.convert(folder, folder / "converted")
    state = save(folder, 0, steps=4, tag="converted")
    harness.assert_same_state(state, resume(folder, 0)[0])


def test_zero0_may_save_over_its_conversion_as_it_can_without_the_fix(session, tmp_path):
    on_ranks(session, save_over_a_conversion, tmp_path, ranks=1)


def split_by(dimension, folder):
    splits = [{"patterns": [".*first.weight"], "partition_type": dimension}]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": splits}}
    torch.manual_seed(len(dimension))
    engine = build(3, nn.ModuleDict({"first": nn.Linear(4, 4, bias=False)}), tensor_parallel=parallel)
    if folder.exists():
        engine.load_checkpoint(folder)
    else:
        engine.save_checkpoint(folder)
    return harness.snapshot(engine)["first.weight", "fp32"]


@pytest.mark.nightly
def test_tp_may_split_another_dimension(session, tmp_path):
    assert torch.equal(*(on_ranks(session, split_by, dimension, tmp_path / "run") for dimension in ("column", "row")))


def refusals(folder, stage=3, model=None, **keywords):
    """Each rank's message. The engine must be as it was."""
    engine = build(stage, model)
    before = harness.snapshot(engine)
    with pytest.raises(harness.CheckpointError) as raised:
        engine.load_checkpoint(folder[dist.get_rank()] if isinstance(folder, list) else folder, **keywords)
    harness.assert_same_state(before, harness.snapshot(engine))
    return from_every_rank(str(raised.value))


@pytest.mark.parametrize(
    ("damage", "message"), [("flipped", "fails its CRC"), ("cut", "truncated"), ("gone", "missing")]
)
def test_a_damaged_shard_is_refused_by_every_rank(session, saved, tmp_path, damage, message):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    file = folder / "global_step3" / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    content = bytearray(file.read_bytes())
    content[content.index(saved[1]["last.bias", "exp_avg"].numpy().tobytes())] ^= 1
    file.write_bytes(content if damage == "flipped" else content[:-100])
    if damage == "gone":
        file.unlink()
    for refusal in on_ranks(session, refusals, folder, seconds=60):
        assert refusal.startswith(str(file)) and message in refusal


@pytest.mark.nightly
def test_ranks_that_find_different_things_all_stop(session, saved, tmp_path):
    on_ranks(session, save, tmp_path / "other", steps=1, tag="global_step3", ranks=1)
    for other, message in [("other", "and rank 1 a native checkpoint of step 1"), ("absent", "no such folder")]:
        for refusal in on_ranks(session, refusals, [saved[0], tmp_path / other], seconds=60):
            assert message in refusal


def changed_model(change):
    model = Model(seed=1)
    if change == "buffer":
        model.register_buffer("count", torch.zeros(1))
    if change == "frozen":
        model.spare = nn.Linear(2, 2).requires_grad_(False)
    return model


def strict_and_not(folder, change):
    (refusal,) = refusals(folder, model=changed_model(change))
    engine = build(3, changed_model(change))
    with warnings_of_fixes() as warned:
        engine.load_checkpoint(folder, load_module_strict=False)
    return refusal, engine.global_steps, warned


@pytest.mark.parametrize(("change", "name"), [("buffer", "count"), ("frozen", "spare.weight")])
def test_a_strict_load_wants_all_of_the_module(session, saved, change, name):
    refusal, steps, (warning,) = on_ranks(session, strict_and_not, saved[0], change, ranks=1)
    assert f"it has nothing for {name}" in refusal
    assert steps == 3 and name in warning


def load_with_own_function(folder):
    def halve_the_norm(src, dst):
        dst.load_state_dict(src | {"norm.weight": src["norm.weight"] / 2})

    return resume(folder, 0, custom_load_fn=halve_the_norm)[0]


def test_a_custom_load_function_gets_the_modules_state(session, tmp_path):
    state = on_ranks(session, save, tmp_path, 3)
    loaded = on_ranks(session, load_with_own_function, tmp_path, ranks=1)
    assert torch.equal(loaded["norm.weight", "fp32"], state["norm.weight", "fp32"] / 2)
    assert torch.equal(loaded["last.weight", "fp32"], state["last.weight", "fp32"])
    assert torch.equal(loaded["norm.weight", "exp_avg"], state["norm.weight", "exp_avg"])


def with_objects_in_the_groups(folder, stage):
    engine = build(stage)
    if folder.exists():
        engine.load_checkpoint(folder)
    else:
        engine.optimizer.param_groups[0]["log"] = Path("saved")
        train(engine)
        engine.save_checkpoint(folder)
    return engine.optimizer.param_groups[0].get("log")


@pytest.mark.parametrize("stage", [0, 2])
def test_an_option_that_is_an_object_is_restored(session, tmp_path, stage):
    on_ranks(session, with_objects_in_the_groups, tmp_path / "run", stage, ranks=1)
    assert on_ranks(session, with_objects_in_the_groups, tmp_path / "run", 3, ranks=1) == Path("saved")


def bytes_read():
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["rchar"])


def large_run(folder, stage):
    engine = build(stage, Model(hidden=100_000), zero={"reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6})
    if not folder.exists():
        train(engine)
        engine.save_checkpoint(folder)
        return weights(engine)
    before = bytes_read()
    engine.load_checkpoint(folder)
    return from_every_rank(bytes_read() - before), weights(engine)


@pytest.mark.parametrize(("source", "target"), [pytest.param(0, 3, marks=pytest.mark.nightly), (3, 2)])
def test_each_rank_reads_its_own_share_once(session, tmp_path, source, target):
    expected = on_ranks(session, large_run, tmp_path / "run", source, ranks=1)
    counts, loaded = on_ranks(session, large_run, tmp_path / "run", target, ranks=3)
    assert torch.equal(loaded, expected)
    share = 3 * expected.nbytes / 3  # the weights and two moments, among three ranks
    assert all(0.99 * share < count < 1.2 * share for count in counts), (counts, share)


def load_into_a_subclass(folder):
    import deepspeed

    deepspeed.DeepSpeedEngine = type("OwnEngine", (deepspeed.DeepSpeedEngine,), {})
    engine = build(2)
    with warnings_of_fixes() as warned, pytest.raises(Exception, match="Automatic adjustment"):
        engine.load_checkpoint(str(folder))
    return warned


def test_an_engine_that_is_not_known_is_left_to_upstream(session, saved):
    (warning,) = on_ranks(session, load_into_a_subclass, saved[0], ranks=1)
    assert "fix direct: it does not cover the class" in warning


def test_a_checkpoint_of_experts_with_tp_is_refused_by_name(session, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    (folder / "global_step3" / "expp_rank_0_mp_rank_01_optim_states.pt").touch()
    for refusal in on_ranks(session, refusals, folder):
        assert "this is a checkpoint of experts together with TP" in refusal
