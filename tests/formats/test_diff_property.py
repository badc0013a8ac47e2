"""Change any one value or file of a real checkpoint, and `diff` does not say equal."""

import random
import re
import shutil

import pytest
import value_changes
from saved_runs import FIXTURES

import harness
from harness.errors import CheckpointError

# A run's folder, and what in a copy of it is changed and compared with the run: itself, or a conversion.
KINDS = {
    "zero0": ("0.20.3/zero0", None),
    "zero0-fp16": ("others/zero0-fp16", None),
    "zero1": ("others/zero1-wrapped", None),
    "zero2-fp16": ("others/zero2-fp16", None),
    "zero3": ("others/zero3-wrapped", None),
    "zero2-tp": ("0.20.3/zero2-tp", None),
    "zero3-tp": ("0.20.3/zero3-tp-fixed", None),
    "muon-on-cuda": ("others/cuda", None),
    "universal": ("others/zero2-fp16", "new"),
    "universal-of-zero0": ("others/zero0-fp16", "ours"),
    "universal-of-zero3": ("0.20.3/zero3-sgd-fixed", "new"),
    "universal-of-tp": ("0.20.3/zero2-tp", "new"),
    "stock": ("others/zero2-fp16", "stock"),
    "stock-of-zero3": ("0.20.3/zero3", "stock"),
    "one-dialect": ("0.20.4/zero2", "ours"),
    "stock-with-members": ("0.20.4/zero2", "stock"),
    "stock-of-zero3-with-members": ("0.20.4/zero3", "stock"),
    "trainer": ("others/trainer-zero2", None),
    "lora": ("others/lora-zero3", None),
    "accelerate": ("others/accelerate", None),
}

# All that may differ, as "file:path", with the reason.
MAY_DIFFER = {
    r".*states\.pt:ds_config\b.*": "a record; the resuming script gives its own",
    r".*:(optimizer_state_dict\.)?overflow": "of the last step; the next one finds its own",
    r"training_args\.bin:(deepspeed|deepspeed_plugin|hf_deepspeed_config)\b.*": "the same record",
    r"training_args\.bin:(distributed_state|local_rank|\w*_setup_devices)\b.*": "of the process that saved it",
    r"training_args\.bin:(output_dir|logging_dir|run_name|resume_from_checkpoint|hub_model_id|hub_token)": "places",
    r"trainer_state\.json:best_model_checkpoint": "a place",
    r"zero/optimizer_state\.pt:optim_roundtrip\.model_crcs.*": "of bytes; the model files' contents are compared",
    r"\w*config\.json:(transformers|peft)_version": "the release that wrote it",
}
# Any number of ranks and any release may have saved an equal state. Where there are shards, those bear witness.
MAY_DIFFER_WITHOUT_SHARDS = r".*model_states\.pt:(dp_world_size|ds_version)"
# The verdict names these: the stock converter's own notes, and its copy of rank 0's shard, which no load reads.
NAMED_IN_STOCK = r".*:(cat_dim|fp32_flat_groups\..*|optimizer_state_dict\.state\.\d+\.(?!step).*)"
# The verdict names this too, and a test below holds it to that.
NAMED_IN_ZERO0 = f"global_step3/mp_rank_00_model_states.pt:module.{value_changes.ADDED}"
MAY_BE_ABSENT = (
    r"latest(_universal)?|zero_to_torch\.py|zero/(calls|second\.weight)/fp32\.pt"  # or are copies that no loader reads
)


class Pair:
    def __init__(self, kind, tmp_path):
        run, conversion = KINDS[kind]
        self.kind, self.is_stock = kind, conversion == "stock"
        tag = (FIXTURES / run / "latest").read_text()

        def others(folder, names):
            """The run's other checkpoints and records."""
            is_top = folder == str(FIXTURES / run)
            return [name for name in names if is_top and name != tag and re.match("global_step|ours|stock|live", name)]

        self.original = shutil.copytree(FIXTURES / run, tmp_path / "original", ignore=others)
        if conversion == "new":
            self.copy = harness.convert(self.original, tmp_path / "copy")
        else:
            source = FIXTURES / run / conversion if conversion else self.original
            self.copy = shutil.copytree(source, tmp_path / "copy")
        self.files = sorted(path for path in self.copy.rglob("*") if path.is_file())
        self.has_shards = any(file.name.endswith("optim_states.pt") for file in self.files)
        comparison = harness.diff(self.original, self.copy)
        assert comparison.passed
        assert bool(comparison.not_compared) == self.is_stock

    def says_equal(self, backwards=False):
        try:
            return harness.diff(*((self.copy, self.original) if backwards else (self.original, self.copy))).passed
        except CheckpointError:
            return False

    def name(self, file, path):
        return f"{file.relative_to(self.copy)}:{'.'.join(map(str, path))}"

    def may_differ(self, name):
        if self.is_stock and re.fullmatch(NAMED_IN_STOCK, name):
            return True
        if self.kind == "zero0" and name == NAMED_IN_ZERO0:
            return True
        if not self.has_shards and re.fullmatch(MAY_DIFFER_WITHOUT_SHARDS, name):
            return True
        return any(re.fullmatch(pattern, name) for pattern in MAY_DIFFER)


def is_all_padding(content, path):
    """A rank's share of a small group may hold no element of any parameter."""
    if path[1:3] == ("base_optimizer_state", "state") and isinstance(path[3], int) and path[4:] != ("step",):
        group = path[3]
    elif path[1:2] == ("single_partition_of_fp32_groups",):
        group = path[2]
    else:
        return False
    return not content["optimizer_state_dict"]["single_partition_of_fp32_groups"][group].numel()


@pytest.mark.parametrize("count", [15, pytest.param(None, marks=pytest.mark.nightly, id="all")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_any_one_value(kind, count, tmp_path):
    pair = Pair(kind, tmp_path)
    files = [file for file in pair.files if file.suffix not in ("", ".py")]
    contents = {file: value_changes.load(file) for file in files}
    places = [(file, path) for file in files for path in value_changes.places(contents[file])]
    places = [(file, path) for file, path in places if not is_all_padding(contents[file], path)]
    places = [place for place in places if not pair.may_differ(pair.name(*place))]
    assert len(places) > 50
    unseen = []
    for number, (file, path) in enumerate(random.Random(kind).sample(places, count) if count else places):
        content = value_changes.changed(value_changes.load(file), path)
        before = file.read_bytes()
        value_changes.save(content, file)
        if pair.says_equal(backwards=number % 2):
            unseen.append(pair.name(file, path))
        file.write_bytes(before)
    assert not unseen, "\n".join(unseen)
    assert pair.says_equal()


def test_a_frozen_weight_beside_a_zero0_save_that_has_none_is_named(tmp_path):
    """Below ZeRO-2 nothing records `exclude_frozen_parameters`, so such a save may have left it out on purpose."""
    pair = Pair("zero0", tmp_path)
    file = pair.copy / NAMED_IN_ZERO0.partition(":")[0]
    value_changes.save(value_changes.changed(value_changes.load(file), ("module", value_changes.ADDED)), file)
    for sides in ((pair.original, pair.copy), (pair.copy, pair.original)):
        (line,) = harness.diff(*sides).not_compared
        assert line == f"{value_changes.ADDED}: {pair.original} was saved without its frozen weights"


@pytest.mark.parametrize("kind", KINDS)
def test_saving_every_file_again_changes_nothing(kind, tmp_path):
    """Or the test above would pass for the wrong reason."""
    pair = Pair(kind, tmp_path)
    for file in pair.files:
        if file.suffix not in ("", ".py"):
            value_changes.save(value_changes.load(file), file)
    assert pair.says_equal()


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_less_or_a_file_more(kind, tmp_path):
    pair, unseen = Pair(kind, tmp_path), []
    for file in pair.files:
        if not re.fullmatch(MAY_BE_ABSENT, name := file.relative_to(pair.copy).as_posix()):
            file.rename(tmp_path / "aside")
            if pair.says_equal():
                unseen.append(f"without {name}")
            (tmp_path / "aside").rename(file)
    for folder in {file.parent for file in pair.files}:
        added = shutil.copy(max(pair.files, key=lambda file: file.parent == folder), folder / "added.pt")
        if pair.says_equal():
            unseen.append(f"with {added}")
        added.unlink()
    assert not unseen
