"""Real checkpoints of several releases, against the state that was captured from the engine which saved them."""

import os
import zipfile

import pytest
import torch
from saved_runs import FIXTURES, MANIFEST, MODEL, ZERO3_MODEL, assert_holds, contents, live_state, run_folder, saved

import harness
from harness.formats.files import pickles
from harness.formats.reading import open_checkpoint

REFUSED = {"0.20.3/pipeline-zero0", "0.20.3/zero0-awkward"}
SAVES = [(run, step) for run, recipe in MANIFEST.items() if run not in REFUSED for step in recipe["saves"]]


@pytest.mark.parametrize(("run", "step"), SAVES)
def test_a_checkpoint_and_its_conversion_hold_the_live_state(run, step, tmp_path):
    assert_holds(saved(run, step), run, step)
    output = harness.convert(saved(run, step), tmp_path / "universal")
    assert_holds(output, run, step)
    assert harness.diff(saved(run, step), output).passed


@pytest.mark.parametrize("run", ["zero1-nadam-fixed", "zero2-muon", "zero2-tp", "zero3-sgd-fixed", "zero2-fp16"])
def test_plain_torch_reads_each_state_from_its_own_file(run, tmp_path):
    output, expected = harness.convert(saved(run), tmp_path / "universal"), {}
    for (name, state), value in live_state(run).values.items():
        if not name.startswith("<") and state not in ("group", "buffer"):
            expected[output / "zero" / name / f"{'fp32' if state == 'frozen' else state}.pt"] = torch.as_tensor(value)
    assert set(output.glob("zero/*/*")) == set(expected)
    for file, value in expected.items():
        content = torch.load(file, weights_only=True)
        found = content["param"] if value.ndim else content
        assert found.dtype == torch.float32
        assert torch.equal(found.double(), value.double())
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None


@pytest.mark.parametrize("run", ["zero1-nadam-fixed", "experts-zero2", "pipeline-zero0-fixed", "0.20.4/zero2"])
def test_a_folder_of_format_1_still_opens(run):
    assert_holds(run_folder(run) / "ours", run)


@pytest.mark.parametrize("run", [run for run, recipe in MANIFEST.items() if "stock" in recipe["converters"]])
def test_adams_tensors_equal_the_stock_converters(run, tmp_path):
    ours, stock = harness.convert(saved(run), tmp_path / "universal"), run_folder(run) / "stock"
    files = sorted(file for file in stock.glob("zero/*/*.pt") if ".gate.gate." not in str(file))  # a second name
    assert {file.stem for file in files} >= {"fp32", "exp_avg", "exp_avg_sq"}
    for file in files:
        contents = (torch.load(path, weights_only=True) for path in (file, ours / file.relative_to(stock)))
        first, second = (content["param"] if isinstance(content, dict) else content for content in contents)
        assert first.dtype == second.dtype
        assert torch.equal(first.reshape(-1), second.reshape(-1))
    assert_holds(stock, run)
    assert harness.diff(stock, ours).passed
    assert harness.diff(saved(run), stock).passed


@pytest.mark.parametrize(("run", "model_file"), [("zero2", MODEL), ("zero3", ZERO3_MODEL)])
def test_the_model_file_is_kept_under_both_names_and_stored_once(run, model_file, tmp_path):
    output = harness.convert(saved(run), tmp_path / "universal", for_deepspeed="0.20.3")
    assert (output / MODEL).read_bytes() == (saved(run) / model_file).read_bytes()
    assert (output / MODEL).samefile(output / ZERO3_MODEL)
    assert pickles.load(output / MODEL)["epoch"] == 7


def test_without_hard_links_the_model_file_is_copied(tmp_path, monkeypatch):
    def unsupported(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", unsupported)
    output = harness.convert(saved("zero2"), tmp_path / "universal", for_deepspeed="0.20.3")
    assert (output / MODEL).read_bytes() == (output / ZERO3_MODEL).read_bytes()


def test_the_number_of_workers_changes_no_tensor(tmp_path):
    one, many = (harness.convert(saved("zero3-tp-fixed"), tmp_path / str(n), workers=n) for n in (1, 8))
    assert contents(one) == contents(many)


def test_the_manifest_says_what_produced_each_run():
    assert {str(folder.relative_to(FIXTURES)) for folder in FIXTURES.glob("[0-9]*/*")} == set(MANIFEST)
    for run, step in SAVES:
        checkpoint, recipe = open_checkpoint(saved(run, step)), MANIFEST[run]
        found = (checkpoint.header["ds_version"], checkpoint.zero, checkpoint.dp, checkpoint.tp)
        assert found == (recipe["deepspeed"], recipe["zero"], recipe["dp"], recipe["tp"])
        assert (checkpoint.ep or 1, checkpoint.pp or 1) == (recipe.get("ep", 1), recipe.get("pp", 1))
