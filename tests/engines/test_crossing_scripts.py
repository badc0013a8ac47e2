"""What may differ between a script's state under DeepSpeed and under torch. test_snapshot_torch.py has a real move."""

import copy

import pytest
import torch
from plain_training import Model

import harness
from harness.engines.crossing_scripts import compare_scripts


def on_torch(*groups):
    """Each group is the number of dimensions of its members, and its options."""
    model = Model()
    model.norm.weight.requires_grad_(False).uniform_()
    trained = [own for own in model.parameters() if own.requires_grad]
    given = [{"params": [own for own in trained if own.ndim in ndims], **options} for ndims, options in groups]
    optimizer = torch.optim.AdamW(given)
    return harness.snapshot(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0))


def as_deepspeed_in_bf16(state):
    state = copy.deepcopy(state)
    for (name, kind), value in list(state.values.items()):
        if kind in ("fp32", "frozen"):
            state.values[name, "working" if kind == "fp32" else kind] = value.bfloat16()
        elif kind in ("maximize", "amsgrad", "foreach"):
            del state.values[name, kind]
    state.values |= {("<engine>", "global_steps"): 0, ("<group 0>", "bias_correction"): True}
    return state


def differences(one, other):
    found = [
        {(own.param, own.state) for own in compare_scripts(*pair).differences} for pair in ((one, other), (other, one))
    ]
    assert found[0] == found[1]
    return found[0]


ALL, MATRICES, VECTORS, NONE = (1, 2), (2,), (1,), ()


@pytest.mark.parametrize("groups", [[ALL], [ALL, NONE], [NONE, ALL], [MATRICES, VECTORS]])
def test_groups_are_matched_by_their_members(groups):
    assert not differences(as_deepspeed_in_bf16(on_torch((ALL, {}))), on_torch(*((own, {}) for own in groups)))


def test_an_option_that_changes_for_some_of_a_groups_members_is_found():
    split = on_torch((MATRICES, {}), (VECTORS, {"weight_decay": 0.0}))
    assert differences(as_deepspeed_in_bf16(on_torch((ALL, {}))), split) == {("<group 1>", "weight_decay")}


def test_parameters_that_change_groups_are_found():
    saved = as_deepspeed_in_bf16(on_torch((MATRICES, {"eps": 1e-6}), (VECTORS, {})))
    loaded = on_torch((VECTORS, {"eps": 1e-6}), (MATRICES, {}))
    assert differences(saved, loaded) == {("<group 0>", "eps"), ("<group 1>", "eps")}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (("first.weight", "working"), torch.zeros(12, 7, dtype=torch.bfloat16)),
        (("norm.weight", "frozen"), torch.ones(12, dtype=torch.bfloat16)),
        (("<group 0>", "bias_correction"), False),
        (("<group 0>", "lr_scale"), 0.5),
    ],
)
def test_what_only_deepspeed_has_must_leave_the_step_alone(key, value):
    torchs = on_torch((ALL, {}))
    deepspeeds = as_deepspeed_in_bf16(torchs)
    deepspeeds.values[key] = value
    assert differences(deepspeeds, torchs) == {key}


def test_an_option_that_deepspeeds_class_lacks_must_be_neutral():
    torchs = on_torch((ALL, {"maximize": True}))
    assert differences(as_deepspeed_in_bf16(torchs), torchs) == {("<group 0>", "maximize")}


@pytest.mark.parametrize(("iteration", "due"), [(-1, set()), (2, {("<scheduler>", "last_epoch")})])
def test_of_deepspeeds_own_scheduler_the_step_is_compared(iteration, due):
    torchs = on_torch((ALL, {}))
    deepspeeds = as_deepspeed_in_bf16(torchs)
    deepspeeds.values = {key: value for key, value in deepspeeds.values.items() if key[0] != "<scheduler>"}
    deepspeeds.values["<scheduler>", "last_batch_iteration"] = iteration
    assert differences(deepspeeds, torchs) == due
    assert "but for its step" in compare_scripts(deepspeeds, torchs).not_compared[-1]
