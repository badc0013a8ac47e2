"""DCP folders that torch saved, as scripts key them, whole and damaged."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from saved_runs import command, refusal  # noqa: F401
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch_runs import DCP_FIXTURES, Run, assert_same_tensors, change_metadata, converted, save

import harness
from harness.errors import CheckpointError

DOWN = "app.model.down.weight"  # in four chunks, two by two


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DCP_FIXTURES / "2.14/app", tmp_path / "saved")


@pytest.mark.parametrize("release", ["2.11", "2.14"])
def test_four_ranks_chunks_give_what_torch_gathered(release):
    model, optimizer = torch.load(DCP_FIXTURES / release / "live.pt")
    due = {(name, "frozen" if name == "scale" else "fp32"): weight for name, weight in model.items()}
    due |= {(name, key): value for name, own in optimizer["state"].items() for key, value in own.items()}
    opened = harness.open_checkpoint(DCP_FIXTURES / release / "app")
    assert_same_tensors(opened, due)
    assert (opened.groups, opened.step) == (optimizer["param_groups"], 3)
    assert opened.scheduler["milestones"] == {2: 1, 5: 1}


def torchtitans(run):
    state = run.state(flattened=True)
    rest = {
        "lr_scheduler": state["scheduler"],
        "train_state": {"step": 3, "ntokens_seen": 9},
        "dataloader": {"0": b"."},
    }
    return state["model"] | {"optimizer": state["optim"]} | rest


def with_optimizers_apart(run):
    first, second = (get_optimizer_state_dict(run.model, optimizer) for optimizer in run.optimizers)
    return run.state() | {"optim": {"muon": first, "adam": second}}


KEYINGS = {
    "plain": Run.state,
    "plain,flattened": lambda run: run.state(flattened=True),
    "app": lambda run: {"app": run.state()},
    "torchtitan": torchtitans,
    "plain,optimizer=optim.muon+optim.adam": with_optimizers_apart,
    "plain,model=net,scheduler=lr_sched,optimizer=opt": lambda run: dict(
        zip(("net", "opt", "lr_sched", "step"), run.state().values(), strict=True)
    ),
}


def muon_and_adamw(groups):
    return [torch.optim.Muon(groups[:1]), torch.optim.AdamW(groups[1:])]


@pytest.mark.parametrize("keys", KEYINGS)
def test_each_keying_is_read_and_kept(keys, tmp_path, command):  # noqa: F811
    run = Run(steps=3, optimizers=muon_and_adamw)
    source = save(KEYINGS[keys](run), tmp_path / "saved")
    opened = harness.open_checkpoint(source)
    assert_same_tensors(opened, run.tensors())
    assert [(group["lr"], group["params"]) for group in opened.groups] == [
        (0.01, ["embed.weight"]),
        (0.05, ["gain", "embed.bias"]),
    ]
    assert (opened.step, opened.scheduler["last_epoch"]) == (3, 3)
    status, printed = command("inspect", source, "--json", tmp_path / "summary.json")
    assert status == 0
    assert f"dcp checkpoint, in float32, int64, with the keys {keys};" in printed
    assert json.loads((tmp_path / "summary.json").read_text())["keys"] == keys
    output, warned = converted(source, tmp_path / "again", to="dcp")
    assert not warned
    assert harness.diff(source, output).passed
    listed = (set(pickle.loads((own / ".metadata").read_bytes()).state_dict_metadata) for own in (source, output))
    assert next(listed) <= next(listed)


def test_accelerates_whole_files_and_its_folders_are_one_state(tmp_path):
    run = Run(steps=3)
    state, whole, sharded = run.state(), tmp_path / "whole", tmp_path / "sharded"
    save({"model": state["model"]}, sharded / "pytorch_model_fsdp_0")
    save({"optimizer": state["optim"]}, sharded / "optimizer_0")
    whole.mkdir()
    torch.save(state["model"], whole / "pytorch_model_fsdp.bin")
    torch.save(state["optim"], whole / "optimizer.bin")
    for own in (whole, sharded):
        torch.save(state["scheduler"], own / "scheduler.bin")
        assert_same_tensors(harness.open_checkpoint(own), run.tensors())
    assert harness.diff(whole, sharded).passed
    with pytest.raises(CheckpointError, match=r"no weights for embed\.bias.*name the folder around both"):
        harness.open_checkpoint(sharded / "optimizer_0")

    content = (whole / "optimizer.bin").read_bytes()
    moment = run.tensors()["embed.weight", "exp_avg"].numpy().tobytes()
    (whole / "optimizer.bin").write_bytes(content.replace(moment, moment[::-1]))
    assert "fails its CRC" in refusal(whole)
    shutil.copy(whole / "optimizer.bin", sharded)
    assert "two runs have saved here" in refusal(sharded)


@pytest.mark.parametrize(
    ("keyed", "cause"),
    [
        (lambda own: {"net": own["model"], "ema": own["model"], "optim": own["optim"]}, "both net and ema could be"),
        (lambda own: own | {"second": own["optim"]}, "embed.weight is in two optimizers"),
        (lambda own: own | {"model": {"gain": own["model"]["gain"]}}, "no weights for embed.bias"),
        (lambda own: {"step": 3}, "it holds no weights"),
    ],
)
def test_an_ambiguous_keying_is_refused(keyed, cause, tmp_path):
    assert cause in refusal(save(keyed(Run(steps=1).state()), tmp_path / "saved"))


def test_states_by_number_are_compared_and_not_converted(tmp_path):
    runs = Run(steps=1), Run(steps=1)
    runs[1].optimizers[0].state[runs[1].model.gain]["exp_avg"] += 1
    first, second = (
        save({"model": run.model.state_dict(), "optim": run.optimizers[0].state_dict()}, tmp_path / str(index))
        for index, run in enumerate(runs)
    )
    assert [found.state for found in harness.diff(first, second).differences] == ["optim.state.1.exp_avg"]
    assert "by number" in refusal(first)
    assert "by number" in refusal(first, to="dcp")


def change_chunk(**fields):
    def change(metadata):
        chunks = metadata.state_dict_metadata[DOWN].chunks
        chunks.sort(key=lambda chunk: chunk.offsets)
        chunks[0] = replace(chunks[0], **{name: torch.Size(value) for name, value in fields.items()})

    return lambda folder: change_metadata(folder, change)


def in_metadata(change):
    return lambda folder: change_metadata(folder, change)


def places_of(metadata):
    return [(index, place) for index, place in metadata.storage_data.items() if index.fqn == DOWN]


def resize(by):
    return lambda folder: (file := folder / "__1_0.distcp").write_bytes(
        (file.read_bytes() + bytes(9))[: -9 + by or None]
    )


def flip_an_element(folder):
    row = torch.load(DCP_FIXTURES / "2.14/live.pt")[0]["up.weight"][0].numpy().tobytes()
    (file,) = [file for file in folder.glob("*.distcp") if row in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(row, row[::-1]))


DAMAGE = {
    "chunks at [0, 0] and [4, 0] overlap": change_chunk(sizes=(5, 4)),
    "lies outside its shape": change_chunk(sizes=(4, 9)),
    "its chunks hold 52 of its 56 elements": change_chunk(sizes=(3, 4)),
    "no file holds its chunk at [1, 0]": change_chunk(offsets=(1, 0)),
    "down.weight is not whole": in_metadata(lambda metadata: metadata.state_dict_metadata[DOWN].chunks.pop()),
    "is in only some of its lists": in_metadata(lambda metadata: metadata.state_dict_metadata.pop(DOWN)),
    "from different saves": in_metadata(
        lambda metadata: setattr(metadata.state_dict_metadata[DOWN].properties, "dtype", torch.int32)
    ),
    "it names the file '../other'": in_metadata(lambda own: setattr(places_of(own)[0][1], "relative_path", "../other")),
    "saved through stream.zstd/1": in_metadata(
        lambda metadata: setattr(places_of(metadata)[0][1], "transform_descriptors", ["stream.zstd/1"])
    ),
    "__1_0.distcp: the file is truncated": resize(-1),
    "__1_0.distcp: the file is from another save": resize(1),
    "__2_0.distcp: the file is missing": lambda folder: (folder / "__2_0.distcp").unlink(),
    "the save did not finish": lambda folder: (folder / ".metadata").unlink(),
    "use_collectives=False": lambda folder: (folder / ".metadata").rename(folder / "__0.metadata"),
    ".metadata: the file is truncated": lambda own: (own / ".metadata").write_bytes(
        (own / ".metadata").read_bytes()[:99]
    ),
    "__4_0.distcp: it is no part of the save": lambda own: shutil.copy(own / "__1_0.distcp", own / "__4_0.distcp"),
    "fails its CRC, in the chunk of app.model.up.weight at [0, 0]": flip_an_element,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_refused_by_name(cause, folder):
    DAMAGE[cause](folder)
    for target in ("universal", "dcp", "safetensors"):
        message = refusal(folder, to=target)
        assert cause in message
        assert message.startswith(str(folder))
    with pytest.raises(CheckpointError):
        harness.diff(DCP_FIXTURES / "2.14/app", folder)


def test_a_stale_file_is_named_when_it_is_allowed(folder, command):  # noqa: F811
    shutil.copy(folder / "__1_0.distcp", folder / "__4_0.distcp")
    status, printed = command("diff", DCP_FIXTURES / "2.14/app", folder, "--no-strict")
    assert status == 0
    assert "not compared: __4_0.distcp" in printed


@pytest.mark.parametrize("stride", [211, pytest.param(5, marks=pytest.mark.nightly)])
def test_no_flipped_bit_of_the_metadata_gives_other_tensors(stride, folder):
    content, due = (folder / ".metadata").read_bytes(), dict(harness.open_checkpoint(folder))
    refused = 0
    for position in range(0, len(content), stride):
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        (folder / ".metadata").write_bytes(flipped)
        try:
            found = dict(harness.open_checkpoint(folder))
        except CheckpointError:
            refused += 1
        else:
            assert_same_tensors(found, due)
    assert refused


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_no_pickle_is_run(tmp_path):
    trap = Trap(tmp_path / "sprung")
    source = save(Run(steps=1).state() | {"own": trap}, tmp_path / "saved")
    change_metadata(source, lambda metadata: setattr(metadata, "storage_meta", trap))
    assert harness.diff(source, source).passed
    assert "own: an object that cannot be read safely is left out" in converted(source, tmp_path / "universal")[1]
    copy, warned = converted(source, tmp_path / "copy", to="dcp")
    assert not warned
    assert harness.diff(source, copy).passed
    assert not trap.file.exists()
