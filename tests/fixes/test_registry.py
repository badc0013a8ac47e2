"""Applying, reverting and reporting the fixes. Each test has a process of its own."""

import importlib.metadata
import json
import sys
import warnings

import pytest
from packaging.specifiers import SpecifierSet
from plain_training import config, initialize, on_ranks, train, weights

import harness.fixes
from harness.fixes import patching, registry
from harness.scenario.vocabulary import FIXES

NEEDED = [fix for fix in registry.records() if importlib.metadata.version("deepspeed") in SpecifierSet(fix.needed)]


def upstream_functions():
    targets = [target for fix in NEEDED for target in (*fix.wraps(), *fix.wraps_on_import)]
    return {target: getattr(*patching.find(target)) for target in targets if "transformers" not in target}


def states(statuses):
    return {status.name: status.state for status in statuses if status.state != "not needed"}


def test_the_names_and_the_files_agree():
    for name, fix in zip(FIXES, registry.records(), strict=True):
        assert fix.name == name
        assert fix.wrong and fix.remove_when and (fix.wraps() or fix.wraps_on_import)


def apply_twice_and_revert(order):
    stock, before = upstream_functions(), states(harness.fixes.status())
    first = states(harness.fixes.apply())
    once = upstream_functions()
    second = states(harness.fixes.apply())
    assert upstream_functions() == once
    assert not any(once[target] is stock[target] for target in stock)
    for names in order:
        harness.fixes.revert(names)
    changed = [target for target, function in upstream_functions().items() if function is not stock[target]]
    return changed, [set(found.values()) for found in (before, first, second, states(harness.fixes.status()))]


@pytest.mark.parametrize("order", [["all", "all"], FIXES], ids=["together", "innermost-first"])
def test_apply_is_repeatable_and_revert_gives_the_same_functions_back(session, order):
    changed, seen = on_ranks(session, apply_twice_and_revert, order, ranks=1, preload=("accelerate",))
    assert changed == []
    assert seen == [{"not applied"}, {"applied"}, {"applied"}, {"not applied"}]


def revert_under_anothers_wrapper():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    stock = train(initialize(config(2)))
    harness.fixes.apply()
    ours, calls = DeepSpeedZeroOptimizer.step, []
    DeepSpeedZeroOptimizer.step = lambda self: calls.append(ours(self))
    fixed = train(initialize(config(2)))
    harness.fixes.revert()
    return stock, fixed, train(initialize(config(2))), len(calls)


def test_revert_keeps_a_wrapper_that_someone_else_has_added(session):
    stock, fixed, reverted, calls = on_ranks(session, revert_under_anothers_wrapper, ranks=1)
    assert reverted == stock != fixed
    assert calls == 2


def trained_in_both_orders(stage):
    """With a loss scale that doubles at every step, since muon-clip and loss-scale-growth wrap the same function."""
    fp16, runs = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}, []
    for order in (FIXES, FIXES[::-1]):
        for name in order:
            harness.fixes.apply(name)
        engine = initialize(config(stage, clip=0.05, fp16=fp16))
        runs.append((train(engine, 4), engine.optimizer.loss_scale, weights(engine).tolist()))
        harness.fixes.revert()
    return runs


@pytest.mark.parametrize("stage", [2, 3])
def test_the_order_in_which_fixes_are_applied_changes_nothing(session, stage):
    forwards, backwards = on_ranks(session, trained_in_both_orders, stage, ranks=1)
    assert forwards == backwards
    assert forwards[1] > 2**4


def step_hook_calls():
    initialize(config(0))  # torch wraps the class's step as the first optimizer is made
    harness.fixes.apply()
    engine, calls = initialize(config(0)), []
    engine.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(engine)
    return len(calls)


def test_an_optimizers_step_hook_runs_once(session):
    assert on_ranks(session, step_hook_calls, ranks=1) == 1


def applied_to(name, version=None, without=None, **keywords):
    import deepspeed

    deepspeed.__version__ = version or deepspeed.__version__
    stock = upstream_functions()
    if without:
        delattr(*patching.find(without))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (status,) = harness.fixes.apply(name, **keywords)
    is_patched = any(getattr(*patching.find(target)) is not stock[target] for target in registry.record(name).wraps())
    return status, is_patched, [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("name", "keywords", "state", "detail"),
    [
        ("muon-clip", {"without": f"{patching.ZERO12}._is_muon_group"}, "unsupported", "has no deepspeed.runtime"),
        ("muon-clip", {"version": "99.0.0+abc123"}, "unsupported", "newer than those tested"),
        ("muon-clip", {"version": "99.0.0", "untested": True}, "applied", "newer than those tested"),
        ("muon-clip", {"version": "0.19.2", "untested": True}, "unsupported", "older than those tested"),
        ("zero0-loss-scale", {"version": "0.18.2"}, "not needed", "does not have the defect"),
    ],
)
def test_a_fix_says_what_became_of_it(session, name, keywords, state, detail):
    status, is_patched, warned = on_ranks(session, applied_to, name, ranks=1, preload=("accelerate",), **keywords)
    assert (status.state, is_patched) == (state, state == "applied")
    assert detail in status.detail
    assert [status.detail in message for message in warned] == ([True] if state == "unsupported" else [])


def with_a_changed_front_end(folder):
    (folder / "later_front_end.py").write_text("class Plugin: ...\n")
    sys.path.insert(0, str(folder))
    registry.record("warmup-lr").wraps_on_import["later_front_end:Plugin.fill_match"] = print
    (before,) = harness.fixes.apply("warmup-lr")
    with pytest.warns(RuntimeWarning, match="there is no later_front_end:Plugin.fill_match"):
        __import__("later_front_end")
    return before.state, harness.fixes.status("warmup-lr")[0].state


def test_a_front_end_that_is_imported_later_and_not_recognised_is_reported(session, tmp_path):
    assert on_ranks(session, with_a_changed_front_end, tmp_path, ranks=1) == ("applied", "unsupported")


def test_a_misspelt_name_is_refused():
    with pytest.raises(harness.InputError, match="did you mean 'muon-clip'"):
        harness.fixes.apply("muon-clipp")


def listed(file):
    from click.testing import CliRunner

    from harness.commands.fixes import command

    result = CliRunner().invoke(command, ["--json", str(file)], catch_exceptions=False)
    return result.exit_code, result.stdout


def test_the_command_lists_every_fix(session, tmp_path):
    code, output = on_ranks(session, listed, tmp_path / "fixes.json", ranks=1)
    assert code == 0
    assert all(f"{fix.name}: applies" in output for fix in NEEDED)
    assert [fix["name"] for fix in json.loads((tmp_path / "fixes.json").read_text())["fixes"]] == list(FIXES)
