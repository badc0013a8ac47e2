"""What the fixes note in a front end's file is no difference from a save without them."""

import torch
from saved_runs import OTHERS, copy_of_run

import harness


def with_note(folder, value):
    run = copy_of_run("accelerate", folder)
    file = run / "random_states_0.pkl"
    torch.save(torch.load(file, weights_only=False) | {"optim_roundtrip_accelerate_accumulation": value}, file)
    return run


def test_a_note_is_compared_only_where_both_have_it(tmp_path):
    noted = with_note(tmp_path / "first", 1)
    assert harness.diff(OTHERS / "accelerate", noted).passed
    assert harness.diff(noted, OTHERS / "accelerate").passed
    assert not harness.diff(noted, with_note(tmp_path / "second", 2)).passed
