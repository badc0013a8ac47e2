"""What the engines keep in different ways crosses, or is named: groups, counts, schedulers and the script's files."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from saved_runs import MODEL, OTHERS, copy_of, copy_of_run, refusal, rewrite, saved, shard
from torch.distributed.checkpoint import _version
from torch_runs import Run, assert_same_tensors, converted, save

import harness


def differing(first, second):
    return [(found.param, found.state) for found in harness.diff(first, second).differences]


def model_file(folder):
    return torch.load(folder / MODEL, weights_only=False)


def with_an_empty_group(groups):
    return [torch.optim.AdamW([groups[0], {"params": [], "lr": 0.7}, groups[1]])]


def test_an_empty_group_is_dropped_as_deepspeed_drops_it(tmp_path):
    run = Run(steps=2, optimizers=with_an_empty_group)
    source = save(run.state(), tmp_path / "dcp")
    output, _ = converted(source, tmp_path / "universal")
    opened = harness.open_checkpoint(output)
    assert [group["initial_lr"] for group in opened.groups] == opened.scheduler["base_lrs"] == [0.02, 0.05]
    comparison = harness.diff(source, output)
    assert comparison.passed
    assert any("one optimizer has 3 and the other 2" in line for line in comparison.not_compared)

    run.optimizers[0].param_groups[2]["eps"] = run.scheduler.base_lrs[2] = 1.0
    changed = save(run.state(), tmp_path / "changed")
    assert differing(changed, output) == [("<group 2>", "eps"), ("<scheduler>", "base_lrs")]


def test_trainer_gets_back_the_empty_group_of_an_adapter(tmp_path):
    output, _ = converted(OTHERS / "lora-zero2", tmp_path / "moved", to="dcp")
    opened = harness.open_checkpoint(output)
    assert [bool(group["params"]) for group in opened.groups] == [True, False]
    assert len(opened.scheduler["base_lrs"]) == 2
    assert not differing(OTHERS / "lora-zero2", output)
    assert "take entry 1 out of each list" in converted(output, output / "global_step3")[1]
    rewrite(output / "scheduler.pt", lambda content: content.update(last_epoch=9))
    assert differing(OTHERS / "lora-zero2", output) == [("<scheduler>", "last_epoch")]


def test_a_script_with_its_own_optimizer_can_keep_its_one_group(tmp_path):
    assert "--keys trainer,same-groups" in converted(OTHERS / "lora-zero2", tmp_path / "two", to="dcp")[1]
    output, warned = converted(OTHERS / "lora-zero2", tmp_path / "one", to="dcp", keys="trainer,same-groups")
    opened = harness.open_checkpoint(output)
    assert len(opened.groups) == len(opened.scheduler["base_lrs"]) == 1
    assert "same-groups" not in warned


@pytest.mark.parametrize("count", [3, 12])
def test_the_scripts_own_step_comes_back_beside_the_engines(count, tmp_path):
    source = copy_of("zero2", tmp_path)
    rewrite(source / MODEL, lambda content: content.update(step=count))
    there, _ = converted(source, tmp_path / "dcp", to="dcp")
    back, warned = converted(there, tmp_path / "moved/universal")
    assert (model_file(back)["step"], model_file(back)["global_steps"]) == (count, 3)
    assert "the script's own" not in warned
    assert not differing(source, there) + differing(there, back) + differing(source, back)
    rewrite(source / MODEL, lambda content: content.update(step=count + 1))
    assert differing(source, there) == [("<client state>", "step")]


def with_deepspeeds_scheduler(tmp_path, steps):
    source = copy_of("zero2", tmp_path)
    rewrite(source / MODEL, lambda content: content.update(lr_scheduler={"last_batch_iteration": steps - 1}))
    return source


def test_deepspeeds_scheduler_is_named_and_its_step_crosses(tmp_path):
    source = with_deepspeeds_scheduler(tmp_path, steps=2)
    assert "only that class can load it" in converted(source, tmp_path / "plain", to="dcp")[1]
    output, warned = converted(source, tmp_path / "titan", to="dcp", keys="torchtitan")
    opened = harness.open_checkpoint(output)
    assert "has no twin in torch" in warned
    assert opened.scheduler["last_epoch"] == 2
    assert all("initial_lr" in group for group in opened.groups)
    assert ("<scheduler>", "last_epoch") not in differing(source, output)
    assert ("<scheduler>", "last_epoch") in differing(with_deepspeeds_scheduler(tmp_path / "later", steps=3), output)


def test_a_scheduler_that_saves_only_its_step_is_compared_by_that(tmp_path):
    state = Run(steps=2).state()
    universal, _ = converted(save(state, tmp_path / "whole"), tmp_path / "universal")
    same, later = (save(state | {"scheduler": {"last_epoch": step}}, tmp_path / str(step)) for step in (2, 3))
    comparison = harness.diff(same, universal)
    assert comparison.passed
    assert any("but for its step" in line for line in comparison.not_compared)
    assert differing(later, universal) == [("<scheduler>", "last_epoch")]
    assert differing(same, tmp_path / "whole")


def test_each_parameter_has_a_count_of_its_own_in_a_whole_file(tmp_path):
    output, _ = converted(OTHERS / "trainer-zero2", tmp_path / "full", to="dcp", keys="trainer-full")
    states = torch.load(output / "optimizer.bin", weights_only=True)["state"].values()
    assert {float(own["step"].add_(1)) for own in states} == {4}


def test_an_earlier_tag_does_not_take_the_last_saves_scheduler(tmp_path):
    source = copy_of_run("trainer-zero2", tmp_path)
    (source / "latest").write_text("global_step9")
    rewrite(source / "scheduler.pt", lambda content: content.update(last_epoch=9))
    opened = harness.open_checkpoint(converted(source / "global_step3", tmp_path / "dcp", to="dcp")[0])
    assert (opened.scheduler or {}).get("last_epoch") != 9


def test_an_export_names_what_it_casts_blindly_and_what_it_leaves(tmp_path):
    source = save(Run(steps=1).state() | {"ema": {"gain": torch.ones(2)}}, tmp_path / "dcp")
    _, warned = converted(source, tmp_path / "weights", to="safetensors", dtype="bf16")
    assert "ema.gain is left out" in warned
    assert "may be a buffer" in warned


def test_a_folder_of_torch_2_3_has_its_optimizer_read(monkeypatch, tmp_path):
    run = Run(steps=2)
    new = save(run.state(), tmp_path / "new")
    monkeypatch.setattr(_version, "_derived_version", "2_3")
    old = save(run.state(), tmp_path / "old")
    assert b"param_groups.0" not in (old / ".metadata").read_bytes()
    first, second = map(harness.open_checkpoint, (old, new))
    assert_same_tensors(first, second)
    assert (first.groups, first.scheduler) == (second.groups, second.scheduler)


def test_what_deepspeed_may_not_follow_is_named(tmp_path):
    def warned(name, run, flattened=False):
        return converted(save(run.state(flattened), tmp_path / name), tmp_path / f"{name}-moved/universal")[1]

    assert "does not record its groups" in warned("flat", Run(steps=1), flattened=True)
    unusual = Run(steps=1, optimizers=lambda groups: [torch.optim.Adam(groups, amsgrad=True)])
    assert "group 0 has amsgrad=True and decoupled_weight_decay=False" in warned("adam", unusual)
    two = Run(steps=1, optimizers=lambda groups: [torch.optim.AdamW([group]) for group in groups])
    assert "its scheduler has rates for 1 of" in warned("two", two)


def test_a_folder_beside_trainers_files_is_named(tmp_path):
    source = copy_of_run("trainer-zero2", tmp_path)
    (source / "teacher").mkdir()
    assert "teacher in" in converted(source, tmp_path / "moved", to="dcp")[1]


def test_an_optimizer_by_number_beside_the_weights_is_not_dropped(tmp_path):
    (folder := tmp_path / "checkpoint-3").mkdir()
    save_file(torch.nn.Linear(2, 2).state_dict(), folder / "model.safetensors")
    torch.save(Run(steps=1).optimizers[0].state_dict(), folder / "optimizer.pt")
    for target in ("dcp", "universal"):
        assert "optimizer.pt has its states by number" in refusal(folder, to=target)
    weights, _ = converted(folder, tmp_path / "weights", to="safetensors")
    assert len(harness.open_checkpoint(harness.convert(weights, tmp_path / "dcp", to="dcp"))) == 2


def test_safetensors_is_no_way_around_a_refusal_or_a_note(tmp_path):
    options = {"to": "safetensors", "with_optimizer": True}
    assert "the script's own epoch" in converted(saved("zero2"), tmp_path / "all", **options)[1]
    source = copy_of("zero2-muon", tmp_path)
    for file in source.glob(shard("*")):
        rewrite(file, lambda content: setattr(content["optimizer_state_dict"]["loss_scaler"], "cur_scale", 512))
    assert "keeps the loss scale in its momentum" in refusal(source, **options)


def test_names_that_from_pretrained_would_miss_are_mended_or_named(tmp_path):
    def exported(folder, *names):
        source = save({"model": {name: torch.ones(2) for name in names}}, tmp_path / folder)
        output, warned = converted(source, tmp_path / f"{folder}-weights", to="safetensors")
        return set(load_file(next(output.glob("*.safetensors")))), warned

    assert exported("compiled", "_orig_mod.module.up.weight") == ({"up.weight"}, "")
    assert "no adapter is named default" in exported("named", "base_model.model.up.lora_A.mine.weight")[1]
