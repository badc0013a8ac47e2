"""`harness.open_checkpoint`, as a Python user calls it."""

import pytest
import torch
from saved_runs import copy_of, live_state, saved, shard
from torch_runs import converted

import harness
from harness.errors import CheckpointError
from harness.formats.files import stored


@pytest.mark.parametrize("kind", ["native", "universal", "dcp", "safetensors"])
@pytest.mark.parametrize("run", ["zero3-muon", "zero0-adafactor"])
def test_every_format_gives_the_live_engines_tensors(run, kind, tmp_path):
    options = {"with_optimizer": True} if kind == "safetensors" else {}
    folder = saved(run) if kind == "native" else converted(saved(run), tmp_path / "out", to=kind, **options)[0]
    opened, live = harness.open_checkpoint(folder), live_state(run)
    due = {key: live[key] for key in live.values if not key[0].startswith("<") and key[1] != "group"}
    assert set(opened) == set(due)
    for key, value in due.items():
        assert opened[key].equal(torch.as_tensor(value)), key
    assert (opened.format, opened.step) == (kind, 3)
    assert opened.groups[0]["lr"] == live["<group 0>", "lr"]


def test_it_is_a_read_only_mapping():
    opened = harness.open_checkpoint(saved("zero2"))
    assert opened.get(("no such", "fp32")) is None
    with pytest.raises(TypeError):
        opened["up.weight", "fp32"] = None
    for key in opened:
        opened[key].fill_(-7)
        assert not (opened[key] == -7).any()


def test_it_reads_only_what_is_asked_for(monkeypatch, tmp_path):
    folder, read, read_into = harness.convert(saved("zero2"), tmp_path / "dcp", to="dcp"), [], stored.read_into
    monkeypatch.setattr(stored, "read_into", lambda *given: read.append(len(given[2])) or read_into(*given))
    opened = harness.open_checkpoint(folder)
    assert set(read) == {4}  # the counts
    read.clear()
    assert [opened["up.weight", "exp_avg"].nbytes] == read


def test_a_save_over_it_is_noticed(tmp_path):
    folder = copy_of("zero2", tmp_path)
    opened = harness.open_checkpoint(folder)
    (folder / shard(0)).write_bytes((saved("zero2", 2) / shard(0)).read_bytes())
    with pytest.raises(CheckpointError, match="it changed while it was being read"):
        opened["up.weight", "fp32"]
