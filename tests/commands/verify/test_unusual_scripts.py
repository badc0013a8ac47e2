"""Healthy scripts that could pass for broken ones, and the reverse."""

import pytest
from script_runs import verify

from harness.report import text

pytestmark = pytest.mark.nightly

LOAD = '    saved = torch.load(args.out / "last.pt", weights_only=False)\n'
WARM_UP = """\
    model(**data[:4])["loss"].backward()
    model.zero_grad()
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    get_optimizer_state_dict(model, adam)
"""
HEALTHY = {
    "evaluates-with-gradients-on": {"with torch.no_grad():": "if True:", "step % 2 == 0": "True"},
    "warms-up-before-the-load": {LOAD: WARM_UP + LOAD},
    "saves-after-every-step": {"default=3": "default=1"},
    "compiled": {"if ranks > 1 else model": 'if ranks > 1 else torch.compile(model, backend="aot_eager")'},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_it_passes_with_its_batches_compared(name, tmp_path):
    result = verify(tmp_path, edits=HEALTHY[name])
    assert result.verdict == "passed", text.failure_lines(result)
    assert not [item for item in result.not_compared if item.startswith("the batches")]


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


def test_the_fixes_cure_a_script_without_an_edit(tmp_path):
    adagrad = {"torch.optim.AdamW": "torch.optim.Adagrad"}
    stock = verify(tmp_path / "stock", "deepspeed", adagrad)
    assert stock.verdict == "failed"
    assert "rate" in stock.reason
    fixed = verify(tmp_path / "fixed", "deepspeed", adagrad, fixes="all")
    assert fixed.verdict == "passed", text.failure_lines(fixed)
    assert "adagrad-rebuild" in fixed.fixes
