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
SECOND_MODEL = "mp_rank_01_model_states.pt"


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


@pytest.mark.parametrize(
    ("run", "risks"),
    [
        ("zero2", []),
        ("zero3-sgd-fixed", ["may refuse the states 'momentum_buffer', or at ZeRO-3 drop them"]),
        ("zero2-muon", ["may refuse the states 'momentum_buffer', or at ZeRO-3 drop them"]),
        ("0.20.4/pipeline-zero1", ["loses a pipeline's buffers"]),
    ],
)
def test_what_the_newer_loader_cannot_take_is_named(run, risks, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        harness.convert(saved(run), tmp_path / "universal", for_deepspeed="0.20.4")
    assert all(risk in str(found.message) for risk, found in zip(risks, caught, strict=True))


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


def test_a_parameter_that_the_stock_converters_lists_have_lost_is_named(tmp_path):
    stock = shutil.copytree(run_folder("0.20.4/zero2") / "stock", tmp_path / "stock")
    rewrite(stock / INDEX, lambda index: index[MEMBERS][0].remove("up.weight"))
    with pytest.raises(CheckpointError, match=r"it lists up\.weight in no group"):
        harness.diff(saved("0.20.4/zero2"), stock)


def test_a_later_stages_buffers_in_the_stock_converters_output_are_compared(tmp_path):
    stock = shutil.copytree(run_folder("0.20.4/pipeline-zero1") / "stock", tmp_path / "stock")
    rewrite(stock / SECOND_MODEL, lambda model: model["module"]["4.calls"].add_(7))
    (found,) = harness.diff(saved("0.20.4/pipeline-zero1"), stock).differences
    assert (found.param, found.state) == (SECOND_MODEL, "module.4.calls")


def test_another_stages_schedule_in_the_stock_converters_output_is_compared(tmp_path):
    first = shutil.copytree(run_folder("0.20.4/pipeline-zero1") / "stock", tmp_path / "first")
    for name in (MODEL, SECOND_MODEL):
        rewrite(first / name, lambda model: model.update(lr_scheduler={"base_lrs": [0.02, 0.005, 0.02, 0.005]}))
    second = shutil.copytree(first, tmp_path / "second")
    assert harness.diff(first, second).passed
    rewrite(second / MODEL, lambda model: model.update(lr_scheduler={"base_lrs": [0.02, 0.005, 0.02, 0.5]}))
    assert not harness.diff(first, second).passed
