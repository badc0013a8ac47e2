"""Healthy scripts that could pass for broken ones, and the reverse."""

import pytest
from script_runs import verify

from harness.engines.deepspeed import cpu_adam
from harness.report import text
from harness.scenario.cases import case_of

pytestmark = pytest.mark.nightly

LOAD = '    saved = torch.load(args.out / "last.pt", weights_only=False)\n'
WARM_UP = """\
    model(**data[:4])["loss"].backward()
    model.zero_grad()
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    get_optimizer_state_dict(model, adam)
"""
SAVE_AND_LINK = """\
        torch.save(state, args.out / f"{step}.pt")
        (args.out / "last.pt").unlink(missing_ok=True)
        (args.out / "last.pt").symlink_to(args.out / f"{step}.pt")
"""
WRAPPER = """\
class Counting(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}

    def step(self):
        self.inner.step()
        self.param_groups[0]["turns"] = self.param_groups[0].get("turns", 0) + 1

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.__setstate__({"param_groups": self.inner.param_groups})


sgd = Counting(sgd)
"""
IMPORTS_FOR_OPS = "from harness.engines.deepspeed import ops\nfrom harness.scenario.cases import case_of\n"
HEALTHY = {
    "wraps-an-optimizer": {"scheduler = torch": WRAPPER + "scheduler = torch"},
    "warms-up-and-evaluates-with-gradients-on": {
        LOAD: WARM_UP + LOAD,
        "with torch.no_grad():": "if True:",
        "step % 2 == 0": "True",
    },
    "saves-after-every-step-and-links-to-it": {
        "default=3": "default=1",
        '        torch.save(state, args.out / "last.pt")\n': SAVE_AND_LINK,
    },
    "overflows-just-before-the-save": {"loss / ACCUMULATION": "loss * (torch.inf if step == 2 else 1) / ACCUMULATION"},
    "compiled": {"if ranks > 1 else model": 'if ranks > 1 else torch.compile(model, backend="aot_eager")'},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_it_passes_with_its_batches_compared(name, tmp_path):
    result = verify(tmp_path, edits=HEALTHY[name])
    assert result.verdict == "passed", text.failure_lines(result)
    assert not [item for item in result.not_compared if item.startswith("the batches")]


def test_a_rank_may_lag_between_two_optimizers_while_another_saves(tmp_path):
    edits = {
        "    scaler.step(sgd)\n": "    time.sleep(0.5 * rank)\n    scaler.step(sgd)\n",
        "dist.all_gather_object(generators, generators[rank])": "pass",
        "while step < STEPS:\n": "while step < STEPS:\n    torch.manual_seed(step)\n    numpy.random.seed(step)\n",
        "norm=torch.nn.BatchNorm1d": "",
    }
    result = verify(tmp_path, "ddp", edits)
    assert result.verdict == "passed", text.failure_lines(result)


def test_the_step_with_which_deepspeed_allocates_state_is_not_counted(tmp_path):
    edits = {
        '"stage": args.zero': '"stage": 0',
        '    "zero_allow': '    "bf16": {"enabled": True},\n    "zero_allow',
        "engine(**data[samples[rank]])": "engine(*(own.bfloat16() for own in data[samples[rank]].values()))",
    }
    result = verify(tmp_path, "deepspeed", edits)
    assert result.verdict == "passed", text.failure_lines(result)
    assert result.exercised["saved_after_step"] == 3


def test_the_rounding_of_deepspeeds_cpu_adam_is_no_failure(tmp_path, session):
    keys = {
        "optimizer": {"type": "adamw"},
        "kernels": "native",
        "phases": [{"zero": 2, "dp": 1}],
        "deepspeed": {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}},
    }
    session.prepare(case_of(keys))  # which compiles the kernel once for all tests
    edits = {
        "torch.manual_seed(": f"{IMPORTS_FOR_OPS}ops.import_built(case_of({keys})[0].scenario)\ntorch.manual_seed(",
        "torch.optim.AdamW": "deepspeed.ops.adam.DeepSpeedCPUAdam",
        '"stage": args.zero': '"stage": 2, "offload_optimizer": {"device": "cpu"}',
        "8, 12": "24, 4",
        "% 3 == 0": "% 20 == 0",
    }
    result = verify(tmp_path, "deepspeed", edits)
    assert result.verdict == "passed", text.failure_lines(result)
    assert result.warnings == [cpu_adam.NOTE]


def test_a_script_that_does_not_repeat_itself_is_neither_passed_nor_blamed(tmp_path):
    result = verify(tmp_path, edits={"loss / ACCUMULATION": "loss * (1 + time.time() % 1e-3) / ACCUMULATION"})
    assert result.verdict == "error"
    assert result.reason.startswith("the script does not repeat itself")
    assert "the losses, the state after each step and any later save" in result.not_compared


def test_a_save_in_the_middle_of_an_accumulation_is_named(tmp_path):
    edits = {
        "        save()\n": "        pass\n",
        "for batch in itertools.islice(stream, ACCUMULATION):": (
            "for turn, batch in enumerate(itertools.islice(stream, ACCUMULATION - skipped)):\n"
            "        skipped = 0\n"
            "        if (step, turn) == (3, 1):\n"
            "            save()"
        ),
        "stream = batches(step * ACCUMULATION)": "skipped = min(step, 1)\nstream = batches(step * 2 + skipped)",
        "norm=torch.nn.BatchNorm1d": "",
    }
    assert "step 4 had only the last 1 of its 2 passes" in verify(tmp_path, edits=edits).reason
