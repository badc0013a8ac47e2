"""The runs in fixtures/checkpoints, and ways to copy, change and compare them."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import harness
from harness.cli import main
from harness.errors import CheckpointError
from harness.formats.files import pickles
from harness.formats.reading import open_checkpoint
from harness.state.snapshot import Snapshot

FIXTURES = Path(__file__).parents[2] / "fixtures" / "checkpoints"
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())
MODEL = "mp_rank_00_model_states.pt"
ZERO3_MODEL = "zero_pp_rank_0_mp_rank_00_model_states.pt"


OTHERS = FIXTURES / "others"


def shard(dp_rank, tp_rank=0):
    return f"zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt"


def run_folder(run):
    return FIXTURES / (run if "/" in run else f"0.20.3/{run}")


def saved(run, step=3):
    return run_folder(run) / f"global_step{step}"


def copy_of(run, folder, step=3):
    return Path(shutil.copytree(saved(run, step), folder / f"global_step{step}"))


def copy_of_run(name, folder):
    """A run in fixtures/checkpoints/others, with the files beside its checkpoint."""
    return Path(shutil.copytree(OTHERS / name, folder / name))


def live_state(run, step=3):
    """What the engine held at the save, less the working weights, which are the master weights rounded."""
    return Snapshot(torch.load(run_folder(run) / f"live{step}.pt", weights_only=True)).without("working")


def assert_holds(folder, run, step=3):
    harness.assert_same_state(live_state(run, step), open_checkpoint(folder).snapshot().without("moe"))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rewrite(file, change):
    """Changes a file's content and saves it again, with sound CRCs."""
    content = pickles.load(file)
    change(content)
    file.unlink()  # its tensors are mapped
    pickles.save(content, file)


def refusal(source, **options):
    """Why `source` cannot be converted. The attempt must leave nothing behind."""
    before = contents(source.parent)
    with pytest.raises(CheckpointError) as refused:
        harness.convert(source, source.parent / "universal", **options)
    assert contents(source.parent) == before
    return str(refused.value)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `roundtrip` in this process, and returns its exit status and all that it printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["roundtrip", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run
