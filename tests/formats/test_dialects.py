"""Conversions, ours and the stock converter's, for the loaders before and after DeepSpeed 0.20.4."""

import importlib.metadata
import shutil
import warnings

import pytest
from saved_runs import MODEL, ZERO3_MODEL, assert_holds, command, contents, rewrite, run_folder, saved  # noqa: F401

import harness
from harness.errors import CheckpointError
from harness.formats.files import pickles

INDEX = "zero/optimizer_state.pt"
MEMBERS = "param_group_param_names"


@pytest.mark.parametrize("run", ["zero2", "zero3"])
@pytest.mark.parametrize(("release", "has_both"), [("0.20.3", True), ("0.20.4", False), ("0.21.0+1a2b3c", False)])
def test_only_older_releases_get_zero3s_dialect_too(run, release, has_both, tmp_path):
    output = harness.convert(saved(run), tmp_path / "universal", for_deepspeed=release)
    index = pickles.load(output / INDEX)
    assert (output / MODEL).exists()
    assert (output / ZERO3_MODEL).exists() == ("optimizer_state_dict" in index) == (MEMBERS not in index) == has_both
    assert_holds(output, run)
    assert harness.diff(saved(run), output).passed


def test_the_installed_release_is_the_default(tmp_path):
    installed = harness.convert(saved("zero2"), tmp_path / "a", for_deepspeed=importlib.metadata.version("deepspeed"))
    assert contents(harness.convert(saved("zero2"), tmp_path / "b")) == contents(installed)


def test_a_conversion_for_a_newer_release_replaces_the_older_one_and_equals_it(command, tmp_path):  # noqa: F811
    older = harness.convert(saved("zero2"), tmp_path / "older", for_deepspeed="0.20.3")
    output = shutil.copytree(older, tmp_path / "universal")
    assert command("convert", saved("zero2"), output, "--for-deepspeed", "0.20.4")[0] == 0
    assert not (output / ZERO3_MODEL).exists()
    assert harness.diff(older, output).passed


def test_a_model_file_that_would_stop_the_newer_loader_is_a_difference(tmp_path):
    output = harness.convert(saved("zero2"), tmp_path / "universal", for_deepspeed="0.20.4")
    shutil.copy(output / MODEL, output / ZERO3_MODEL)
    assert [(found.param, found.kind) for found in harness.diff(saved("zero2"), output).differences] == [
        (ZERO3_MODEL, "extra")
    ]


@pytest.mark.parametrize(("run", "is_warned"), [("zero3-sgd-fixed", True), ("zero2-muon", True), ("zero2", False)])
def test_states_that_the_newer_loader_drops_are_named(run, is_warned, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        harness.convert(saved(run), tmp_path / "universal", for_deepspeed="0.20.4")
    assert any("may drop 'momentum_buffer' without an error" in str(found.message) for found in caught) == is_warned


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["newest"], "'newest' is no release"), (["0.20.4", "--to", "dcp"], "only a conversion to universal")],
)
def test_a_wrong_release_is_refused_before_anything_is_written(options, cause, command, tmp_path):  # noqa: F811
    status, said = command("convert", saved("zero2"), tmp_path / "out", "--for-deepspeed", *options)
    assert status == 2 and cause in said
    assert not contents(tmp_path)


@pytest.mark.parametrize("run", ["0.20.4/zero2", "0.20.4/pipeline-zero1"])
def test_the_stock_converters_lists_of_members_must_agree_with_its_model_files(run, tmp_path):
    stock = shutil.copytree(run_folder(run) / "stock", tmp_path / "stock")
    rewrite(stock / INDEX, lambda index: index[MEMBERS].reverse())
    with pytest.raises(CheckpointError, match="in group 0, and the model file does not"):
        harness.diff(saved(run), stock)


@pytest.mark.parametrize("group", range(4))
def test_each_stages_groups_in_the_stock_converters_output_are_compared(group, tmp_path):
    stock = shutil.copytree(run_folder("0.20.4/pipeline-zero1") / "stock", tmp_path / "stock")
    rewrite(stock / INDEX, lambda index: index["param_groups"][group].update(lr=0.5))
    assert not harness.diff(saved("0.20.4/pipeline-zero1"), stock).passed
