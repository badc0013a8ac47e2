"""What `diff` says of each kind of thing that a checkpoint holds, and that it raises no false alarm."""

import argparse
import collections
import json
import shutil

import numpy
import pytest
import torch
import value_changes
from saved_runs import MODEL, OTHERS, ZERO3_MODEL, command, copy_of, copy_of_run, rewrite, saved, shard  # noqa: F401

import harness
from harness.errors import CheckpointError

# ruff: noqa: F811  (`command` is a fixture)


def found(first, second):
    return {(difference.param, difference.state) for difference in harness.diff(first, second).differences}


def edit(file, change):
    change(content := value_changes.load(file))
    file.unlink()  # as a copy does, this breaks a hard link
    value_changes.save(content, file)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((OTHERS / "zero2-fp16", OTHERS / f"again-zero{zero}") for zero in (0, 2, 3)),
        (OTHERS / "zero2-fp16/stock", OTHERS / "again-zero3"),
        (saved("zero3"), OTHERS / "again-tp"),
        (saved("zero2-tp"), saved("zero3-tp-fixed")),
        (saved("zero2"), saved("zero2-fixed")),
        (saved("zero0"), saved("0.18.2/zero0")),
        (OTHERS / "zero1-wrapped", OTHERS / "zero3-wrapped"),
        (OTHERS / "lora-zero2", OTHERS / "lora-zero2/ours"),
        (OTHERS / "cuda", OTHERS / "cuda/global_step1_universal"),
    ],
    ids=lambda path: "/".join(path.parts[-2:]),
)
def test_one_state_saved_in_two_ways_is_equal(first, second, tmp_path):
    assert found(first, second) == found(second, first) == set()
    if not (second / "zero").exists():
        assert found(first, harness.convert(second, tmp_path / "universal")) == set()


@pytest.mark.parametrize("run", ["trainer", "lora"])
def test_trainers_runs_at_two_stages_differ_only_by_rounding(run):
    comparison = harness.diff(OTHERS / f"{run}-zero2", OTHERS / f"{run}-zero3")
    assert comparison.differences
    for difference in comparison.differences:
        assert difference.actual == pytest.approx(difference.expected, rel=1e-3), str(difference)
    left_out = "lm_head.weight" if run == "lora" else "model.safetensors"
    assert any(left_out in line for line in comparison.not_compared)


@pytest.mark.parametrize(
    "name", [ZERO3_MODEL, "mp_rank_01_model_states.pt", "zero_pp_rank_0_mp_rank_01_model_states.pt"]
)
def test_each_model_file_of_a_conversion(name, tmp_path):
    output = harness.convert(saved("zero2-tp"), tmp_path / "universal", for_deepspeed="0.20.3")
    edit(output / name, lambda content: content.update(global_steps=9))
    assert (name, "global_steps") in found(saved("zero2-tp"), output)
    for spoil in (lambda file: file.write_bytes(b""), lambda file: file.unlink()):
        spoil(output / name)
        with pytest.raises(CheckpointError, match=name):
            harness.diff(saved("zero2-tp"), output)


CONTAINERS = {
    "array": lambda number: numpy.array([1.0, number]),
    "half": numpy.float16,
    "deque": lambda number: collections.deque([number]),
    "defaultdict": lambda number: collections.defaultdict(int, a=number),
    "set": lambda number: {"a", number},
    "object": lambda number: argparse.Namespace(inner=argparse.Namespace(weights=torch.full((2,), number))),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("owner", ["<scheduler>", "<group 0>", "<client state>"])
def test_a_value_inside_any_container(container, owner, tmp_path):
    def with_value(number, folder):
        source, value = copy_of("zero2", tmp_path / folder), {"mine": CONTAINERS[container](number)}
        if owner == "<group 0>":
            for rank in (0, 1):
                inner = lambda content: content["optimizer_state_dict"]["base_optimizer_state"]  # noqa: E731
                rewrite(source / shard(rank), lambda content: inner(content)["param_groups"][0].update(value))  # noqa: B023
        else:
            rewrite(source / MODEL, lambda c: c.update({"lr_scheduler": value} if owner == "<scheduler>" else value))
        return source

    first = with_value(2.0, "first")
    assert found(first, with_value(2.0, "same")) == set()
    ((param, state),) = found(first, with_value(3.0, "other"))
    assert (param, state.partition(".")[0]) == (owner, "mine")


def test_a_few_working_weights_that_are_nan(tmp_path):
    output = harness.convert(saved("zero2-fp16"), tmp_path / "universal")
    content = value_changes.load(output / MODEL)
    content["module"]["up.weight"][3, 1] = torch.nan
    value_changes.save(content, output / MODEL)
    assert found(saved("zero2-fp16"), output) == found(output, output) == {("up.weight", "working")}


def test_weights_that_were_edited_on_purpose_equal_their_conversion(tmp_path, command):
    source = copy_of("zero2", tmp_path)
    rewrite(source / MODEL, lambda content: content["module"]["up.weight"].mul_(2))
    output = harness.convert(source, tmp_path / "universal", strict=False)
    assert command("diff", "--no-strict", source, output)[0] == 0
    assert command("diff", "--no-strict", source, saved("zero2"))[0] == 1


def test_the_clip_is_compared_where_only_the_config_has_it(tmp_path):
    source = copy_of("zero3", tmp_path)
    for file in source.iterdir():
        rewrite(file, lambda content: content["ds_config"].update(gradient_clipping=0.5))
    assert found(saved("zero2"), source) == {("<engine>", "clip_grad")}


def test_the_clients_state_may_hold_itself_and_a_nan(tmp_path):
    def with_value(number, folder):
        mine = argparse.Namespace(best=float("nan"), number=number)
        mine.itself = mine
        rewrite(copy_of("zero2", tmp_path / folder) / MODEL, lambda content: content.update(mine=mine))
        return tmp_path / folder / "global_step3"

    assert found(with_value(1, "first"), with_value(1, "same")) == set()
    assert found(with_value(1, "again"), with_value(2, "other")) == {("<client state>", "mine.number")}


def test_a_large_parameter_is_compared_to_its_last_element(tmp_path):
    source = copy_of("zero0", tmp_path)

    def enlarge(content):
        content["module"]["up.weight"] = torch.rand(700, 500)
        content["optimizer"]["state"][0].update(exp_avg=torch.rand(500, 700).T, exp_avg_sq=torch.rand(700, 500))

    rewrite(source / MODEL, enlarge)
    output = harness.convert(source, tmp_path / "universal")
    assert found(source, output) == set()
    edit(output / "zero/up.weight/exp_avg.pt", lambda content: content["param"][-1, -1].add_(1))
    assert found(source, output) == {("up.weight", "exp_avg")}


def test_trainers_files_are_found_from_the_checkpoints_own_folder(tmp_path):
    run = copy_of_run("lora-zero3", tmp_path)
    edit(run / "scheduler.pt", lambda content: content.update(last_epoch=1))
    (run / "rng_state_1.pth").unlink()
    differing = {("scheduler.pt", "last_epoch"), ("rng_state_1.pth", "file")}
    assert found(OTHERS / "lora-zero3/global_step3", run / "global_step3") == differing


def test_what_changes_from_process_to_process_is_no_difference(tmp_path):
    first, second = (copy_of_run("lora-zero3", tmp_path / name) for name in ("first", "second"))
    edit(second / "adapter_config.json", lambda content: content["target_modules"].reverse())
    for seconds, run in enumerate((first, second)):
        edit(run / "trainer_state.json", lambda content: content["log_history"][0].update(eval_runtime=seconds))  # noqa: B023
    comparison = harness.diff(first, second)
    assert comparison.passed
    assert comparison.not_compared == ["trainer_state.json log_history.eval_runtime: not the same, but that is a time"]


def test_an_unknown_file_is_compared_by_its_bytes(tmp_path):
    first, second = (copy_of_run("accelerate", tmp_path / name) for name in ("first", "second"))
    for run in (first, second):
        (run / "data").mkdir()
        (run / "data/position.txt").write_text("41")
        (run / "data/up").symlink_to("..")
    assert found(first, second) == set()
    (second / "data/position.txt").write_text("42")
    assert found(first, second) == {("data/position.txt", "file")}


def test_a_file_beside_the_checkpoints_is_compared_or_named_and_a_log_is_named(tmp_path):
    runs = [tmp_path / "first", tmp_path / "second"]
    for number, run in enumerate(runs):
        harness.convert(saved("zero2"), run / "universal")
        torch.save({"weight": torch.tensor(number)}, run / "ema.pt")
        (run / "train.log").write_text(run.name)
    comparison = harness.diff(*runs)
    assert [difference.param for difference in comparison.differences] == ["ema.pt"]
    assert f"train.log in {runs[0]}: logs, which no load reads" in comparison.not_compared
    for run in runs:
        (run / "latest").write_text(copy_of("zero2", run).name)
    comparison = harness.diff(*(run / "global_step3" for run in runs))
    assert comparison.passed
    assert [line.partition(" beside ")[0] for line in comparison.not_compared] == ["ema.pt, train.log"] * 2


def test_a_key_of_the_optimizers_that_a_conversion_leaves_out_is_warned_of(tmp_path):
    source = copy_of("zero2", tmp_path)
    for file in source.glob("*optim_states.pt"):
        edit(file, lambda content: content["optimizer_state_dict"]["base_optimizer_state"].update(k=5))
    with pytest.warns(RuntimeWarning, match="the optimizer saved 'k', which a universal checkpoint has no place for"):
        harness.convert(source, tmp_path / "universal")


def test_what_is_left_out_is_under_the_verdict_and_in_the_json(tmp_path, command):
    source = shutil.copytree(OTHERS / "zero3-wrapped/global_step3", tmp_path / "source")
    (source / "notes.txt").write_text("mine")
    output = harness.convert(source, tmp_path / "universal")
    status, printed = command("diff", source, output, "--json", tmp_path / "diff.json")
    verdict, *rest = printed.splitlines()
    assert (status, verdict.partition(";")[0]) == (0, "equal")
    left_out = json.loads((tmp_path / "diff.json").read_text())["not_compared"]
    assert rest == [f"not compared: {line}" for line in left_out]
    assert ["args.seed" in left_out[0], "running_mean" in left_out[0], "notes.txt" in left_out[1]] == [True] * 3
