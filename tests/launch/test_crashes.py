"""An exception is told with its cause and its place, and without a tensor's elements."""

import types

import pytest
import torch

from harness.crashes import cause_of, place_of, without_tensors
from harness.report.text import failure_lines

PLANTS = """
import torch

def asserts(state):
    assert (
        len(state.files) > 0 and state.weights.any()
    )

def refused_by_torch():
    torch.optim.SGD([])

def gives_up():
    raise NotImplementedError

def looks_up_a_weight(phase, rank):
    print(torch.full((30, 30), 0.4321))
    {}[torch.nn.Parameter(torch.full((30, 30), 0.4321))]
"""


@pytest.fixture
def raised(tmp_path):
    """pytest would give an assert in this file a message."""
    (path := tmp_path / "plants.py").write_text(PLANTS)
    exec(compile(PLANTS, str(path), "exec"), plants := {"__name__": "plants", "__package__": "own.kit"})

    def raised(function, *arguments):
        with pytest.raises(Exception) as caught:
            plants[function](*arguments)
        return caught.value

    return raised


def test_a_bare_assert_shows_its_whole_test_and_its_small_values(raised):
    error = raised("asserts", types.SimpleNamespace(files=[], weights=torch.ones(3)))
    statement = "`assert len(state.files) > 0 and state.weights.any()`"
    assert cause_of(error) == f"AssertionError: {statement} failed, with state.files = []"
    assert place_of(error).startswith("asserts, own/kit/plants.py:")


def test_another_bare_error_shows_its_line(raised):
    assert cause_of(raised("gives_up")) == "NotImplementedError: no message, from `raise NotImplementedError`"


def test_an_error_that_torch_explains_is_put_down_to_its_caller(raised):
    assert place_of(raised("refused_by_torch")) == "refused_by_torch, own/kit/plants.py:10"


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (torch.nn.Parameter(torch.randn(50, 50) * 1e9), "tensor([...], requires_grad=True)"),
        (torch.tensor([float("nan"), -float("inf")]).bfloat16(), "tensor([...], dtype=torch.bfloat16)"),
        ({"used": torch.tensor([[True]]), "step": torch.tensor(3)}, "{'used': tensor([...]), 'step': tensor(3)}"),
        (torch.ones(2).numpy(), "array([...], dtype=float32)"),
        (torch.ones(0), "tensor([])"),
    ],
)
def test_a_tensors_elements_are_left_out(value, shown):
    assert " ".join(without_tensors(repr(value)).split()) == shown


def test_no_part_of_a_ranks_crash_spells_out_a_tensor(run_scenario, tmp_path):
    (tmp_path / "plants.py").write_text(PLANTS)
    keys = {"optimizer": {"type": "sgd"}, "phases": [{"zero": 0, "dp": 1}], "setup": "plants:looks_up_a_weight"}
    result = run_scenario(tmp_path, **keys)
    assert "KeyError: tensor([...]" in failure_lines(result)[0]
    assert "0.4321," not in str(vars(result.crash))


ZERO2, ZERO3 = ({"zero": zero, "dp": 1, "steps": 1} for zero in (2, 3))


def test_a_bare_assert_of_deepspeeds_is_told_with_its_place(run_scenario):
    crashed = run_scenario(optimizer={"type": "adamw"}, fixes="none", phases=[ZERO2, ZERO3 | {"resume": "direct"}])
    assert "AssertionError: `assert len(self.ckpt_list) > 0` failed, with self.ckpt_list = []" in str(crashed.crash)
    assert "(in check_ckpt_list, deepspeed/runtime/state_dict_factory.py:" in failure_lines(crashed)[0]


@pytest.mark.nightly
def test_each_of_several_cures_says_what_it_cures(session, run_scenario, monkeypatch):
    monkeypatch.setattr(session, "find_cures", True)
    groups = [{"params": "matrices", "type": "muon"}, {"type": "adamw"}]
    both = run_scenario(optimizer=groups, clip=0.05, fixes="none", phases=[ZERO2, ZERO3])
    said = [line for line in failure_lines(both) if line.startswith("  - without ")]
    assert "without muon-clip, reference fails in phase 0" in said[0]
    assert "without universal, it stops in phase 0, converting" in said[-1]
