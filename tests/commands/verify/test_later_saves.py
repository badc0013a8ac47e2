"""What both runs save after the resume is compared too."""

import json

import pytest
import torch
from recorded_runs import PYTHON, verdict
from torch_runs import save


def saved_again(run, content, name="last.pt"):
    run.out.mkdir(exist_ok=True)
    if name.endswith(".json"):
        (run.out / name).write_text(json.dumps(content))
    else:
        torch.save(content, run.out / name)
    run.later_files.append(name)


@pytest.mark.parametrize(
    ("one", "other", "outcome"),
    [
        ({"ema": torch.zeros(3)}, {"ema": torch.ones(3)}, "failed"),
        ({"best_loss": 0.5}, {"best_loss": 0.6}, "failed"),
        ({"ema": {"time_embedding": torch.zeros(3)}}, {"ema": {"time_embedding": torch.ones(3)}}, "failed"),
        ({"generator": torch.zeros(3)}, {"generator": torch.full([3], 0.5)}, "failed"),
        ({"{'time_interval': None}": {"best": 0.5}}, {"{'time_interval': None}": {"best": 0.6}}, "failed"),
        ({"tokens": 7}, {}, "failed"),
        ({"time_step": 7}, {"time_step": 4}, "failed"),
        ({"loader_rng": torch.zeros(3).byte()}, {"loader_rng": torch.ones(3).byte()}, "failed"),
        ({"rng": (3, (1, 2), None)}, {"rng": (3, (1, 5), None)}, "passed"),
        ({"opt": {"resume": False, "ckpt": None}}, {"opt": {"resume": True, "ckpt": "last.pt"}}, "passed"),
        ({"meta": {"options": {"epochs": 1}}}, {"meta": {"options": {"epochs": 2}}}, "passed"),
        ({"step_times": [1.5]}, {"step_times": [2.5]}, "passed"),
        ({"wallTime": 1.5}, {"wallTime": 2.5}, "passed"),
        ({"args": {"resume": None}}, {"args": {"resume": "last.pt"}}, "passed"),
    ],
)
def test_a_later_save_is_compared_but_for_times_and_arguments(first, resumed, one, other, outcome):
    resumed.ranks[0].updates[-1].generators_after[PYTHON] = "other"
    saved_again(first, one)
    saved_again(resumed, other)
    result = verdict(first, resumed)
    assert result.verdict == outcome
    assert next(iter(one)) in (result.reason or result.not_compared[-1])


@pytest.mark.parametrize(
    ("name", "key", "outcome"),
    [("state.json", "tokens", "failed"), ("metrics.json", "tokens", "passed"), ("state.json", "log_history", "passed")],
)
def test_json_beside_a_later_save_is_compared_unless_it_is_a_log(first, resumed, name, key, outcome):
    saved_again(first, {key: 72}, name)
    saved_again(resumed, {key: 36}, name)
    result = verdict(first, resumed)
    assert result.verdict == outcome
    assert key in (result.reason or result.not_compared[-1])


def test_a_resumed_run_must_save_when_the_other_did(first, resumed):
    saved_again(first, {})
    assert verdict(first, resumed).reason.startswith("the resumed run did not save last.pt")


def test_a_file_that_only_the_resumed_run_overwrites_is_compared(first, resumed):
    for run in (first, resumed):
        saved_again(run, {})
    torch.save({"loss": 0.1}, first.out / "best.pt")
    saved_again(resumed, {"loss": 0.3}, "best.pt")
    assert verdict(first, resumed).reason.startswith("the next save differs in loss of best.pt")


def saved_again_by_dcp(run, content):
    folder = save(content, run.out / "step-6")
    run.later_files += sorted(str(file.relative_to(run.out)) for file in folder.iterdir())
    return folder


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"ema": {"w": torch.ones(3)}, "tokens": 7}, "the next save differs in ema.w of step-6"),
        ({"ema": {"w": torch.zeros(3)}, "tokens": 4}, "the next save differs in tokens of step-6"),
        ({"ema": {"w": torch.zeros(3)}}, "the next save differs in tokens of step-6"),
    ],
)
def test_a_later_dcp_folder_is_compared_item_by_item(first, resumed, other, words):
    saved_again_by_dcp(first, {"ema": {"w": torch.zeros(3)}, "tokens": 7})
    saved_again_by_dcp(resumed, other)
    assert verdict(first, resumed).reason.startswith(words)


def test_equal_dcp_folders_leave_only_the_time_uncompared(first, resumed):
    for run, seconds in ((first, 1.5), (resumed, 2.5)):
        saved_again_by_dcp(run, {"ema": torch.zeros(3), "train": {"elapsed": seconds}})
    result = verdict(first, resumed)
    assert result.verdict == "passed"
    about_it = [item for item in result.not_compared if "step-6" in item]
    assert about_it == ["step-6 train.elapsed: not the same, but that is a time"]


def test_a_later_dcp_folder_that_is_cut_short_is_named(first, resumed):
    saved_again_by_dcp(first, {"ema": torch.zeros(3)})
    (saved_again_by_dcp(resumed, {"ema": torch.zeros(3)}) / "__0_0.distcp").write_bytes(b"PK")
    assert "step-6: it cannot be read to its end" in verdict(first, resumed).not_compared[-1]
