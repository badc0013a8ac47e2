"""`diff` is never silently equal where one side is DCP."""

import copy

import pytest
import torch
from saved_runs import MODEL, copy_of, copy_of_run, rewrite, saved
from torch_runs import Run, converted, save

import harness


def leaves(value, path=()):
    is_branch = isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict))
    if not is_branch:
        yield path
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, (*path, key))


def altered(value):
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, list | tuple):
        return value[:-1]
    return value + 1


def changed(state, path, remove):
    holder = state = copy.deepcopy(state)
    for key in path[:-1]:
        holder = holder[key]
    if remove:
        del holder[path[-1]]
    else:
        holder[path[-1]] = altered(holder[path[-1]])
    return state


@pytest.mark.parametrize(
    ("flattened", "remove"),
    [(False, False), *(pytest.param(*both, marks=pytest.mark.nightly) for both in [(0, 1), (1, 0), (1, 1)])],
)
def test_a_change_to_any_item_is_a_difference_or_is_named(flattened, remove, tmp_path):
    state = Run(steps=2).state(bool(flattened)) | {"ema": {"gain": torch.ones(2)}, "loader": {"position": 4}}
    first = save(state, tmp_path / "first")
    assert harness.diff(first, save(state, tmp_path / "same")).passed
    for number, path in enumerate(leaves(state)):
        try:
            comparison = harness.diff(first, save(changed(state, path, remove), tmp_path / str(number)))
        except harness.CheckpointError:
            assert remove or path[-1] == "params", path
            continue
        is_named = remove and any(str(path[-1]).split(".")[-1] in line for line in comparison.not_compared)
        assert not comparison.passed or is_named, path


def test_a_nan_is_a_difference_even_from_itself(tmp_path):
    state = Run(steps=1).state()
    state["optim"]["state"]["embed.bias"]["exp_avg"][0] = torch.nan
    folder = save(state, tmp_path / "saved")
    assert [(found.param, found.state) for found in harness.diff(folder, folder).differences] == [
        ("embed.bias", "exp_avg")
    ]


def test_within_allows_rounding_and_no_other_count(tmp_path):
    state = Run(steps=2).state()
    first, close = save(state, tmp_path / "first"), copy.deepcopy(state)
    close["optim"]["state"]["embed.bias"]["exp_avg"] *= 1 + 1e-6
    assert harness.diff(first, save(close, tmp_path / "close"), within=1e-5).passed
    assert not harness.diff(first, tmp_path / "close").passed
    close["optim"]["state"]["embed.bias"]["step"] += 1
    assert not harness.diff(first, save(close, tmp_path / "later"), within=0.9).passed


@pytest.mark.parametrize("run", ["zero0-awkward-fixed", "zero2-tp", "zero3-muon", "0.19.9/zero3-awkward"])
def test_a_deepspeed_checkpoint_equals_its_conversions_in_both_directions(run, tmp_path):
    there, _ = converted(saved(run), tmp_path / "dcp", to="dcp")
    back, _ = converted(there, tmp_path / "universal")
    for pair in ((saved(run), there), (there, saved(run)), (there, back), (saved(run), back)):
        comparison = harness.diff(*pair)
        assert comparison.passed, comparison.differences
        assert any("loss scaler" in line for line in comparison.not_compared)


def test_another_step_of_the_run_differs_in_every_part(tmp_path):
    earlier, _ = converted(saved("zero2", 2), tmp_path / "dcp", to="dcp")
    states = {found.state for found in harness.diff(saved("zero2"), earlier).differences}
    assert states >= {"fp32", "exp_avg", "exp_avg_sq", "step", "global_steps"}


def test_the_clients_state_is_compared_or_named(tmp_path):
    source = copy_of("zero2", tmp_path)
    output, _ = converted(source, tmp_path / "dcp", to="dcp")
    rewrite(source / MODEL, lambda content: content.update(epoch=99, extra=1))
    comparison = harness.diff(source, output)
    assert [found.state for found in comparison.differences] == ["epoch"]
    assert any(line.startswith("extra in") for line in comparison.not_compared)


def test_weights_alone_are_not_the_checkpoint(tmp_path):
    output, _ = converted(saved("zero2"), tmp_path / "weights", to="safetensors")
    assert list(map(str, harness.diff(saved("zero2"), output).differences)) == ["<optimizer> state: missing"]


def test_trainers_files_are_compared_across_engines(tmp_path):
    source = copy_of_run("trainer-zero3", tmp_path)
    output, _ = converted(source, tmp_path / "moved", to="dcp")
    assert harness.diff(source, output).passed
    state = output / "trainer_state.json"
    state.write_text(state.read_text().replace('"max_steps": 3', '"max_steps": 4'))
    (output / "mine.txt").touch()
    comparison = harness.diff(source, output)
    assert [(found.param, found.state) for found in comparison.differences] == [("trainer_state.json", "max_steps")]
    assert any(line.startswith("mine.txt") for line in comparison.not_compared)
