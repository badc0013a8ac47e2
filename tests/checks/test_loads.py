"""A phase's `load`, its changed settings and DeepSpeed's getters. fixtures/faults/loads.py has their planted faults."""

import pytest
from plain_training import ADAMW, config, initialize, on_ranks, train, warnings_of_fixes

import harness
import harness.fixes
from fixtures.faults import FAULTS, hosts
from fixtures.faults.fault import run
from harness.reference.schedule import PartialLoad, Schedule
from harness.scenario.capacity import Limits
from harness.scenario.cases import case_of
from harness.scenario.loads import LoadOptions

ALONE = {"zero": 2, "dp": 1, "steps": 2}
OWN_SCHEDULERS = """
class Halving:
    def __init__(self, optimizer, every):
        self.optimizer, self.every, self.count = optimizer, every, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] /= 1 if self.count % self.every else 2

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def nothing(optimizer):
    pass
"""


def test_an_older_save_takes_its_steps_again_and_the_model_alone_counts_anew():
    loads = [{}, {"module_only": True}, {"phase": 0}, {"phase": 1}]
    phases = [ALONE | {"steps": steps, "load": load} for steps, load in zip((1, 2, 4, 8), loads, strict=True)]
    scenario = case_of({"optimizer": {"type": "sgd"}, "phases": phases})[0].scenario
    assert [scenario.resumers_of(phase) for phase in range(4)] == [[1, 2], [3], [], []]
    assert [scenario.steps_before(phase) for phase in range(4)] == [0, 1, 1, 3]
    assert [scenario.steps_counted(phase) for phase in range(4)] == [1, 2, 5, 10]


@pytest.mark.parametrize(
    ("load", "first", "rates"),
    [
        ({"optimizer_states": False}, 0, [1, 0.5, 0.5]),
        ({"scheduler_states": False}, 3, [0.5, 0.5, 0.25]),
        ({"module_only": True}, 0, [1, 1, 0.5]),
    ],
)
def test_the_reference_takes_the_rate_from_the_optimizer_and_the_count_from_the_scheduler(load, first, rates):
    keys = {"optimizer": {"type": "sgd", "lr": 1}, "scheduler": {"type": "StepLR", "step_size": 2, "gamma": 0.5}}
    schedule = Schedule(case_of(keys | {"phases": ALONE})[0].scenario, (PartialLoad(LoadOptions(**load), 3),))
    assert [schedule.options(first + step)[0]["lr"] for step in range(3)] == rates


def test_a_partial_load_has_no_continue_and_says_so(run_scenario):
    result = run_scenario(**hosts.NO_OPTIMIZER)
    assert (result.verdict, [check.name for check in result.checks if check.phase]) == (
        "passed",
        ["restore", "reference"],
    )
    assert [item.partition(":")[0] for item in result.not_compared] == ["continue in phase 1"]


def test_a_scheduler_of_the_users_own_is_followed(run_scenario, tmp_path):
    (tmp_path / "own_schedulers.py").write_text(OWN_SCHEDULERS)
    keys = {"optimizer": {"type": "sgd", "lr": 0.4}, "phases": [ALONE, ALONE]}
    result = run_scenario(tmp_path, **keys, scheduler={"type": "own_schedulers:Halving", "every": 3})
    assert (result.verdict, [step.lr for step in result.steps]) == ("passed", [[0.4], [0.4], [0.4], [0.2]])


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("scheduler", "frontend", "message"),
    [
        ({"type": "own_schedulers:nothing"}, "deepspeed", "must return a scheduler, and a NoneType has no step"),
        ({"type": "own_schedulers:Halving"}, "deepspeed", "missing 1 required positional argument: 'every'"),
        ({"type": "own_schedulers:Halving", "every": 3}, "accelerate", "takes only torch's LRScheduler"),
    ],
)
def test_a_scheduler_that_cannot_run_is_refused(run_scenario, tmp_path, scheduler, frontend, message):
    (tmp_path / "own_schedulers.py").write_text(OWN_SCHEDULERS)
    with pytest.raises(harness.ScenarioError, match=message):
        run_scenario(tmp_path, optimizer={"type": "sgd"}, phases=ALONE, scheduler=scheduler, frontend=frontend)


@pytest.fixture
def streaming(session, monkeypatch):
    """Makes a small run take a large one's path, on which checkpoints are removed once they have served."""
    monkeypatch.setattr(session, "limits", Limits(unchecked_bytes=0, digests_from=0, large_bytes=16))
    return session


@pytest.mark.nightly
@pytest.mark.parametrize("name", ["older_save", "module_only", "no_optimizer"])
def test_by_digests_it_passes(streaming, name):
    result = run(streaming, hosts.HOSTS[name] | {"precision": "bf16"})
    assert result.verdict == "passed", result.crash or result.failed_checks


@pytest.mark.nightly
@pytest.mark.parametrize("name", ["optimizer_all_the_same", "getter_raises_on_one_rank", "getter_reads_a_stale_copy"])
def test_by_digests_a_fault_is_caught(streaming, name):
    fault = next(fault for fault in FAULTS if fault.name == f"loads.{name}")
    assert fault.miss(run(streaming, fault.scenario("bf16"))) is None


@pytest.mark.nightly
def test_a_large_run_keeps_an_older_save_and_samples_the_getters(run_scenario):
    phases = [
        ALONE | {"steps": 1},
        ALONE | {"steps": 1},
        ALONE | {"steps": 1, "resume": "native", "load": {"phase": 0}},
    ]
    model = {"type": "mlp", "sizes": [8, 3000, 3000, 2]}
    result = run_scenario(model=model, optimizer={"type": "adamw"}, phases=phases, checks=["convert", "restore"])
    assert result.verdict == "passed", result.crash or result.failed_checks
    assert any("give for 5 of 10 parameters" in item for item in result.not_compared)


def clip_after_loading(folder, new_clip):
    harness.fixes.apply("changed-settings")
    engine = initialize(config(2, ADAMW, clip=1.0))
    train(engine)
    engine.optimizer.clip_grad = 0.5
    engine.save_checkpoint(folder)
    engine = initialize(config(2, ADAMW, clip=new_clip))
    with warnings_of_fixes() as warned:
        engine.load_checkpoint(folder)
    return engine.optimizer.clip_grad, len(warned)


@pytest.mark.parametrize(("new_clip", "due"), [(1.0, (0.5, 0)), (2.0, (2.0, 1))])
def test_a_clip_that_the_script_set_stands_until_the_config_changes(session, tmp_path, new_clip, due):
    assert on_ranks(session, clip_after_loading, str(tmp_path), new_clip, ranks=1) == due


@pytest.mark.nightly
def test_getters_that_are_wrong_without_a_load_do_not_blame_the_loader(run_scenario):
    pair = {"zero": 2, "dp": 2, "steps": 1}
    shuffled = pair | {"deepspeed": {"zero_optimization": {"round_robin_gradients": True}}}
    result = run_scenario(optimizer={"type": "adamw"}, phases=[pair, shuffled])
    assert (result.verdict, ["round_robin_gradients" in item for item in result.not_compared]) == ("passed", [True])


@pytest.mark.parametrize(("fixes", "unanswered"), [("none", ["exp_avg", "exp_avg_sq"]), ("getter-groups", [])])
def test_a_getter_that_raises_without_a_load_is_named_as_not_compared(run_scenario, fixes, unanswered):
    groups = [{"params": "matrices", "type": "adamw"}, {"type": "adamw", "lr": 0.1}]
    result = run_scenario(optimizer=groups, fixes=fixes, phases=[ALONE, ALONE | {"resume": "native"}])
    assert (result.verdict, [item.partition(" through ")[0] for item in result.not_compared]) == ("passed", unanswered)
