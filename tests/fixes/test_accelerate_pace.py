"""accelerate-scheduler, in scripts that move from two processes to three and to one. None of them uses DeepSpeed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from plain_training import on_ranks, warnings_of_fixes
from torch.optim import lr_scheduler

import harness.fixes

FIX = "accelerate-scheduler"
PRELOAD = ("accelerate", "transformers.optimization")
STEPS, ROWS, SAVES = 12, 6, (4, 8)


def transformers(name, **lengths):
    def build(optimizer, factor):
        from transformers import optimization

        return getattr(optimization, name)(optimizer, **{key: steps * factor for key, steps in lengths.items()})

    return build


def warm_then_cosine(optimizer, factor):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=factor), lr_scheduler.CosineAnnealingLR(optimizer, 30)]
    return lr_scheduler.SequentialLR(optimizer, parts, [factor])


class OwnScheduler(lr_scheduler.ExponentialLR): ...


SCHEDULERS = {
    "cosine": transformers("get_cosine_schedule_with_warmup", num_warmup_steps=2, num_training_steps=30),
    "plateau": transformers("get_wsd_schedule", num_warmup_steps=1, num_stable_steps=9, num_decay_steps=20),
    "constant": transformers("get_constant_schedule"),
    "own lambda": lambda optimizer, factor: lr_scheduler.LambdaLR(optimizer, lambda tick: 1 - tick / (50 * factor)),
    "annealing": lambda optimizer, factor: lr_scheduler.CosineAnnealingLR(optimizer, 30 * factor),
    "one cycle": lambda optimizer, factor: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=16 * factor),
    "sequence": warm_then_cosine,
    "own class": lambda optimizer, factor: OwnScheduler(optimizer, 0.9),
    "own plateau": lambda optimizer, factor: lr_scheduler.LambdaLR(optimizer, lambda tick: float(tick < 10 * factor)),
}
MENDED = [(name, habit) for name in list(SCHEDULERS)[:7] for habit in ("multiplies", "does not multiply")]
MENDED += [("cosine", "multiplies, and keeps each process's batch")]
RIGHT_ON_STOCK = [("cosine", "steps once"), ("cosine", "multiplies, and corrects the count")]
WARNED_OF = {
    ("cosine", "keeps each process's batch"): "the global batch has changed as well, from 4 to 6",
    ("own class", "does not multiply"): "does not cover the class",
    ("own plateau", "multiplies"): "cannot be told",
}


def script(folder, name, habit, done):
    """Returns the rate of each step after `done`."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=habit != "steps once")
    processes = accelerator.num_processes
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01, momentum=0.9)
    scheduler = SCHEDULERS[name](optimizer, processes if "multiplies" in habit else 1)
    loader = torch.utils.data.DataLoader(range(60), 2 if "each process's batch" in habit else ROWS // processes)
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    if done:
        accelerator.load_state(folder / f"{name} {habit} {done} from {2 if done == SAVES[0] else 3}")
    if done and "corrects" in habit:
        scheduler.scheduler.last_epoch = scheduler.scheduler.last_epoch * processes // (2 if done == SAVES[0] else 3)
    rates = []
    for step in range(done + 1, STEPS + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        if step in SAVES:
            accelerator.save_state(folder / f"{name} {habit} {step} from {processes}")
    accelerator.wait_for_everyone()
    return rates


def all_scripts(folder, done):
    rates, warned = {}, {}
    for fixes in ("none", FIX):
        harness.fixes.apply(fixes)
        for case in (*MENDED, *RIGHT_ON_STOCK, *WARNED_OF):
            with warnings_of_fixes() as warned[case]:
                rates[fixes, case] = script(folder / fixes, *case, done)
    return rates, warned


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def whole(session, folder):
    return on_ranks(session, all_scripts, folder, 0, ranks=2, preload=PRELOAD)[0]


@pytest.fixture(scope="module")
def moved(session, folder, whole):
    return on_ranks(session, all_scripts, folder, SAVES[0], ranks=3, preload=PRELOAD)


def test_an_uninterrupted_run_is_as_it_was(whole):
    assert [case for fixes, case in whole if whole[fixes, case] != whole["none", case]] == []


@pytest.mark.parametrize("case", MENDED, ids=" ".join)
def test_the_rates_go_on_where_stock_changes_them(whole, moved, case):
    rates, warned = moved
    due = pytest.approx(whole["none", case][SAVES[0] :], rel=1e-12)
    assert (rates[FIX, case], warned[case]) == (due, [])
    assert rates["none", case] != due or case[0] == "constant"


@pytest.mark.parametrize("case", RIGHT_ON_STOCK, ids=" ".join)
def test_a_script_that_compensates_is_left_alone(whole, moved, case):
    rates, warned = moved
    assert rates[FIX, case] == rates["none", case] == pytest.approx(whole["none", case][SAVES[0] :], rel=1e-12)
    assert warned[case] == []


@pytest.mark.parametrize("case", WARNED_OF, ids=" ".join)
def test_what_cannot_be_decided_is_warned_of_and_left_to_stock(moved, case):
    rates, warned = moved
    assert rates[FIX, case] == rates["none", case]
    assert [WARNED_OF[case] in text for text in warned[case]] == [True]


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.nightly)])
def test_the_pace_outlasts_a_second_resume(session, folder, whole, moved, ranks):
    rates, _ = on_ranks(session, all_scripts, folder, SAVES[1], ranks=ranks, preload=PRELOAD)
    for case in MENDED:
        assert rates[FIX, case] == pytest.approx(whole["none", case][SAVES[1] :], rel=1e-12), case


def from_a_stock_save(folder):
    harness.fixes.apply(FIX)
    with warnings_of_fixes() as warned:
        return script(folder / "none", *MENDED[0], SAVES[0]), warned


def test_a_save_without_the_fix_is_warned_of(session, folder, moved):
    rates, warned = on_ranks(session, from_a_stock_save, folder, ranks=3, preload=PRELOAD)
    assert rates == moved[0]["none", MENDED[0]]
    assert ["saved without this fix" in text for text in warned] == [True]


IMPORTS = """
import sys, harness.fixes
from harness.fixes.registry import records

states = harness.fixes.apply([fix.name for fix in records() if fix.package == "accelerate"])
print({found.state for found in states}, [name for name in ("accelerate", "deepspeed", "torch") if name in sys.modules])
"""
ALL_FIXES = """
import sys, harness.fixes
harness.fixes.apply()
print("accelerate" in sys.modules)
"""


@pytest.mark.parametrize(
    ("program", "printed"),
    [(IMPORTS, "{'applied'} []"), pytest.param(ALL_FIXES, "False", marks=pytest.mark.nightly)],
    ids=["accelerate's", "all"],
)
def test_applying_imports_no_package_that_the_script_does_not_use(program, printed):
    root = Path(harness.__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True, timeout=300)
    assert run.stdout.splitlines()[-1:] == [printed], run.stderr


def micro_batches_in_the_first_step(folder):
    """After a save at an accumulation of 4, by what the resumed script builds with and then sets."""
    from accelerate import Accelerator

    def in_a_step(accelerator):
        for count in range(1, 10):
            with accelerator.accumulate():
                if accelerator.sync_gradients:
                    return count

    harness.fixes.apply("accelerate-accumulation")
    accelerator, found = Accelerator(cpu=True, gradient_accumulation_steps=4), {}
    in_a_step(accelerator)
    accelerator.save_state(folder)
    for built, then in ((3, 3), (1, 4), (4, 3)):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=built)
        accelerator.load_state(folder)
        accelerator.gradient_accumulation_steps = then
        found[built, then] = in_a_step(accelerator)
    return found


def test_the_first_step_is_whole_whenever_the_script_sets_its_accumulation(session, tmp_path):
    found = on_ranks(session, micro_batches_in_the_first_step, tmp_path, ranks=1, preload=PRELOAD)
    assert found == {(3, 3): 3, (1, 4): 4, (4, 3): 3}


def with_a_newer_accelerate(folder):
    import accelerate

    accelerate.__version__ = "99.0.0"
    with warnings_of_fixes() as at_first:
        (before,) = harness.fixes.apply(FIX)
    with warnings_of_fixes() as warned:
        for _ in range(2):
            accelerate.Accelerator(cpu=True).save_state(folder)
    return before.state, at_first, harness.fixes.status(FIX)[0].state, warned


def test_an_untested_accelerate_concerns_only_a_script_that_saves_its_state(session, tmp_path):
    before, at_first, after, warned = on_ranks(session, with_a_newer_accelerate, tmp_path, ranks=1, preload=PRELOAD)
    assert (before, at_first, after) == ("not applied", [], "unsupported")
    assert ["Accelerate 99.0.0 is newer" in text for text in warned] == [True]
