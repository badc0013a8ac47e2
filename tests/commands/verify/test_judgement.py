"""The verdict on recorded runs."""

import copy

import pytest
from recorded_runs import CPU, PYTHON, record, tensor, update, verdict

from harness.commands.verify.judgement import judge
from harness.report import html, text
from harness.results import Report, Result


def test_equal_runs_pass_and_what_no_second_save_showed_is_said(first, resumed):
    result = verdict(first, resumed)
    assert (result.verdict, result.warnings) == ("passed", [])
    assert "only a second save shows that" in result.not_compared[0]


@pytest.mark.parametrize("ranks", [2, 3])
def test_one_element_on_one_rank_fails_the_restore(first, tmp_path, ranks):
    def change(rank, model, optimizer):
        if rank == 1:
            optimizer.state[model[0].weight]["exp_avg"][2, 1] += 1

    result = verdict(first, record(tmp_path / "resumed", 4, ranks, change))
    (found,) = result.checks[0].differences
    assert (result.verdict, found.param, found.state) == ("failed", "0.weight", "exp_avg")
    assert 1 in found.ranks
    assert found.index == [2, 1]
    assert "the optimizer's state of 1 of the 4 parameters" in result.reason


def test_a_rank_may_resume_with_rank_0s_statistics_but_with_no_others(tmp_path):
    first = record(tmp_path / "first", 1, change=lambda rank, model, _: model[1].running_mean.add_(rank))
    borrowed = verdict(first, record(tmp_path / "borrowed", 4))
    assert borrowed.verdict == "passed"
    assert "they resumed with rank 0's" in borrowed.not_compared[0]
    stray = record(tmp_path / "stray", 4, change=lambda rank, model, _: model[1].running_mean.add_(2 * rank))
    assert verdict(first, stray).reason.startswith("before step 4 on rank 1, the model's buffers")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (
            "rates",
            [0.9],
            "in step 5 on rank 1, the rate is that of step 2 (0.9, where 0.75 was due): the scheduler was",
        ),
        (
            "rates",
            [0.7],
            "in step 5 on rank 1, the rate is that of step 6 (0.7, where 0.75 was due): the schedule is a",
        ),
        ("rates", [0.750001], "in step 5 on rank 1, the rate is 0.750001, where 0.75 was due"),
        ("inputs", ["other"], "step 5 on rank 1 got its samples, but another input differs"),
        ("is_training", False, "in step 5 on rank 1, the model is in evaluation mode"),
        ("losses", [0.25], "in step 5 on rank 1, the loss is 0.25, where 0.2 was due"),
        ("state", {"<scheduler>": {"last_epoch": 5}}, "after step 5 on rank 1, w fp32 differs"),
        ("generators_after", {CPU: "x", PYTHON: "unused"}, "in step 5, rank 1's CPU generator was drawn from"),
    ],
)
def test_each_part_of_a_step_is_compared_on_each_rank(first, resumed, field, value, cause):
    setattr(resumed.ranks[1].updates[1], field, value)
    result = verdict(first, resumed)
    assert result.verdict == "failed"
    assert result.reason.startswith(cause)
    assert [(check.passed, check.failed_steps) for check in result.checks] == [(True, []), (False, [5])]


def test_the_reports_show_the_cause_and_blame_no_loader(first, resumed):
    resumed.ranks[0].updates[0].rates = [0.95]
    result = verdict(first, resumed)
    for report in ("\n".join(text.failure_lines(result)), html.render(Report(results=[result]))):
        assert "the rate is that of step 1 (0.95, where 0.8 was due): the scheduler was not restored" in report
        assert "continue failed in the resumed run (PyTorch DP2) at step 4" in report
        assert "loaded but not used" not in report


def test_a_resume_that_ends_early_or_late_fails(first, resumed):
    short = copy.deepcopy(resumed)
    for rank in short.ranks:
        rank.updates.pop()
    assert verdict(first, short).reason.startswith("the resumed run ended after step 5")
    for rank in first.ranks:
        rank.updates.pop()
    assert verdict(first, resumed).reason.startswith("the resumed run went on past step 5")


def test_a_generator_that_no_step_draws_from_is_only_named(first, resumed):
    for own in resumed.ranks[0].updates:
        own.generators_before[PYTHON] = own.generators_after[PYTHON] = "other"
    result = verdict(first, resumed)
    assert (result.verdict, result.warnings) == ("passed", [])
    assert result.not_compared[0].startswith("the Python generator: not restored")
    first.ranks[0].updates[0].generators_before[PYTHON] = "before the shuffle"
    assert "perhaps to shuffle the next epoch" in verdict(first, resumed).warnings[0]


def test_noise_proves_nothing_and_hides_no_wrong_rate(first, resumed):
    again = copy.deepcopy(resumed)
    resumed.ranks[0].updates[0].losses, again.ranks[0].updates[0].losses = [0.2501], [0.2502]
    result = verdict(first, resumed, again)
    assert result.verdict == "error"
    assert result.reason.startswith("the script does not repeat itself")
    resumed.ranks[0].updates[2].rates = again.ranks[0].updates[2].rates = [0.1]
    result = verdict(first, resumed, again)
    assert result.verdict == "failed"
    assert result.reason.startswith("in step 6 on rank 0, the rate is 0.1")


def test_another_layout_is_judged_by_the_global_batch(first, tmp_path):
    resumed = record(tmp_path / "resumed", 4, ranks=3)
    result = verdict(first, resumed)
    assert result.verdict == "passed"
    assert ["cannot match at another layout" in item for item in result.not_compared] == [True]
    for rank, own in enumerate(resumed.ranks):
        own.updates[0].samples = update(1, rank, 3).samples
    assert verdict(first, resumed).reason == "step 4 got the global batch of step 1: the data order started again"
    for own in resumed.ranks:
        own.updates[0].samples = [f"augmented {sample}" for sample in own.updates[0].samples]
    assert verdict(first, resumed).not_compared[1].startswith("the global batch: none of its samples")


def test_one_rank_that_ends_early_fails(first, resumed):
    resumed.ranks[1].updates.pop()
    assert verdict(first, resumed).reason.startswith("the resumed run ended on rank 1 after step 5")


def test_a_model_that_the_resumed_run_makes_later_is_compared_from_then_on(first, resumed):
    first.ranks[0].start.state["Average: w"] = {"frozen": tensor("old")}
    for own in first.ranks[0].compared:
        own.state["Average: w"] = {"frozen": tensor("old")}
    result = verdict(first, resumed)
    assert (result.verdict, result.not_compared[0]) == ("passed", "Average, while only one of the runs had this model")
    resumed.ranks[0].updates[1].state["Average: w"] = {"frozen": tensor("new")}
    assert verdict(first, resumed).reason.endswith("as an EMA is, differs: Average has begun anew")


def test_noise_that_spreads_to_the_inputs_is_not_blamed_on_the_resume(first, resumed):
    again = copy.deepcopy(resumed)
    for run, noise in ((resumed, 0.2501), (again, 0.2502)):
        run.ranks[0].updates[0].losses = [noise]
        run.ranks[0].updates[1].inputs = [f"made with {noise}"]
    result = verdict(first, resumed, again)
    assert result.verdict == "error"
    assert "the batches, the generators and the rates from step 5 on" in result.not_compared


def test_two_resumes_may_differ_in_a_generator(first, resumed):
    resumed.ranks[0].updates[0].losses = [0.2501]
    again = copy.deepcopy(resumed)
    again.ranks[0].updates[0].generators_before[CPU] = "unseeded"
    assert verdict(first, resumed, again).reason.startswith("the script does not repeat itself")


def test_ranks_that_disagree_prove_nothing_at_another_layout(tmp_path):
    first = record(tmp_path / "first", 1, change=lambda rank, model, _: model[0].weight.add_(rank))
    result = verdict(first, record(tmp_path / "resumed", 4, 3, lambda rank, model, _: model[0].weight.zero_()))
    assert result.verdict == "error"
    assert result.reason.startswith("the ranks of the uninterrupted run disagree on 0.weight fp32")


def test_state_that_one_rank_holds_is_compared_at_another_layout(tmp_path):
    def held_by(holder):
        return lambda rank, model, optimizer: rank == holder or optimizer.state.pop(model[0].weight)

    first = record(tmp_path / "first", 1, change=held_by(1))
    assert verdict(first, record(tmp_path / "moved", 4, 3, held_by(2))).verdict == "passed"
    assert "such as 0.weight, was not restored" in verdict(first, record(tmp_path / "lost", 4, 3, held_by(None))).reason


def test_the_mode_is_compared_at_another_layout(first, tmp_path):
    resumed = record(tmp_path / "resumed", 4, ranks=3)
    resumed.ranks[2].updates[0].is_training = False
    assert verdict(first, resumed).reason.startswith("in step 4 on rank 2, the model is in evaluation mode")


def test_ranks_that_share_their_samples_after_a_move_fail(first, tmp_path):
    resumed = record(tmp_path / "resumed", 4, ranks=3)
    for own in resumed.ranks:
        own.updates[0].samples = update(4, 0, 3).samples
    assert verdict(first, resumed).reason.startswith("step 4 got another global batch")


def test_a_larger_global_batch_is_left_out_unless_the_data_starts_again(first, tmp_path):
    resumed = record(tmp_path / "resumed", 4, ranks=3)
    resumed.ranks[0].updates[0].samples.append("one more")
    assert "the global batch: it has 7 samples, and had 6" in verdict(first, resumed).not_compared
    for rank, own in enumerate(resumed.ranks):
        own.updates[0].samples = [*update(1, rank, 3).samples, f"one more for {rank}"]
    assert verdict(first, resumed).reason == "step 4 got samples of step 1: the data order started again"


def test_a_scheduler_that_ticks_faster_gets_a_warning_while_its_rates_agree(first, tmp_path):
    resumed = record(tmp_path / "resumed", 4, ranks=3)
    for run in (first, resumed):
        run.ranks[0].start.state["<scheduler>"] = {"last_epoch": 3}
    for own in resumed.ranks[0].updates:
        own.state["<scheduler>"]["last_epoch"] *= 2
    assert "ticks 2 times a step, and did once, but its count went from 3 to 3" in verdict(first, resumed).warnings[0]


@pytest.mark.parametrize(("norm", "outcome"), [(1 + 1e-8, "passed"), (1.0, "failed"), (1 + 1e-5, "failed")])
def test_ddps_order_excuses_only_a_gradient_that_is_rounded_otherwise(tmp_path, norm, outcome):
    first, resumed = record(tmp_path / "first", 1, ranks=3), record(tmp_path / "resumed", 4, ranks=3)
    due, got = first.ranks[0].compared[0], resumed.ranks[0].compared[0]
    due.gradient_norm, due.gradient_rounding, got.gradient_norm = 1.0, 2**-23, norm
    due.state["0.weight"], got.state["0.weight"] = {"fp32": tensor("one")}, {"fp32": tensor("other")}
    assert verdict(first, resumed).verdict == outcome
    got.state["<scheduler>"]["last_epoch"] = 1
    assert verdict(first, resumed).verdict == "failed"
    got.state["<scheduler>"]["last_epoch"] = 4
    resumed.ranks[0].compared[2].rates = [0.1]
    assert verdict(first, resumed).verdict == "failed"


def test_a_rate_that_stops_changing_is_named_and_needs_no_second_resume(first, resumed):
    for rank in resumed.ranks:
        for own in rank.updates:
            own.rates, own.state["<scheduler>"] = [0.8], {"last_epoch": 3}
    result = Result("train.py")
    judge(result, first, resumed, pytest.fail)
    assert result.reason.startswith("in step 5, the rate stays 0.8, where 0.75 was due")
