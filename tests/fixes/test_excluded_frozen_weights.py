"""A save may leave its frozen weights out on purpose, as Trainer does with the base of a LoRA model."""

import pytest
import torch
from plain_training import ADAMW, Model, config, initialize, on_ranks, train, warnings_of_fixes, weights
from torch import nn

import harness.fixes


def with_a_base(stage, seed, has_new_layer=False, **settings):
    """Its frozen part is the same in every run, and one weight of it has two names."""
    harness.fixes.apply()
    model = Model(seed)
    torch.manual_seed(100)
    model.first, model.head = nn.Linear(7, 12).requires_grad_(False), nn.Linear(7, 12, bias=False)
    model.head.weight = model.first.weight
    if has_new_layer:
        model.new = nn.Linear(2, 2).requires_grad_(False)
    return initialize(config(stage, ADAMW, **settings), model)


def save_and_load(folder, source, target):
    engine = with_a_base(source, 0)
    train(engine, 2)
    engine.save_checkpoint(folder / "whole")
    engine.save_checkpoint(folder / "lora", exclude_frozen_parameters=True)
    harness.convert(folder / "lora", folder / "converted" / "step")
    warnings = []
    for saved, is_universal, has_new_layer in [
        ("lora", False, False),
        ("converted", True, False),
        ("lora", False, True),
    ]:
        resumed = with_a_base(target, 1, has_new_layer, universal=is_universal)
        with warnings_of_fixes() as warned:
            resumed.load_checkpoint(folder / saved, load_module_strict=False)
        assert torch.equal(weights(resumed)[: len(weights(engine))], weights(engine))
        warnings.append(warned)
    with pytest.raises(harness.CheckpointError, match=r"it has nothing for first\.(weight|bias)"):
        with_a_base(target, 1).load_checkpoint(folder / "lora")
    return warnings


@pytest.mark.parametrize(("source", "target"), [(0, 3), (1, 3), (2, 3), (3, 2)])
def test_a_base_that_was_left_out_is_no_difference_and_no_loss(session, tmp_path, source, target):
    direct, universal, (warning,) = on_ranks(session, save_and_load, tmp_path, source, target, ranks=1)
    assert direct == universal == []
    assert "has no weights for the frozen new.weight, new.bias, left as it was built" in warning
    assert harness.diff(tmp_path / "lora", tmp_path / "converted").passed
    for pair in [("whole", "lora"), ("lora", "whole"), ("whole", "converted")]:
        comparison = harness.diff(*(tmp_path / name for name in pair))
        assert comparison.differences == []
        assert any("first.bias" in line and "without its frozen weights" in line for line in comparison.not_compared)
