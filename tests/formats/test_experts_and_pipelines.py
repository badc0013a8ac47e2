"""Each file of a checkpoint of experts or of a pipeline is read, checked, and compared."""

import re
import shutil

import pytest
import torch
from saved_runs import MODEL, command, contents, copy_of, refusal, rewrite, run_folder, saved, shard  # noqa: F401

import harness
from harness.errors import CheckpointError
from harness.formats.reading import open_checkpoint

# ruff: noqa: F811  (`command` is a fixture)

EXPERT = "layer_0_expert_{}_mp_rank_00_model_states.pt".format
LAYER = "layer_{:02d}-model_states.pt".format
EP_OPTIMIZER = "expp_rank_{}_mp_rank_00_optim_states.pt".format
RUNS = [
    *("experts-zero0-fixed", "experts-zero2", "mixtral-zero0-bf16", "mixtral-zero2", "mixtral-zero3"),
    *("pipeline-zero0-fixed", "pipeline-zero0-bf16", "pipeline-zero1"),
]


def is_noticed(first, second):
    try:
        return not harness.diff(first, second).passed
    except CheckpointError:
        return True


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.numel() and value.is_floating_point() else []
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def spoil(content, index=0):
    tensors_in(content)[index].view(-1)[0] += 1


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("is_converted", [False, True])
def test_diff_notices_a_change_in_any_file_and_the_loss_of_any(run, is_converted, tmp_path):
    folder = harness.convert(saved(run), tmp_path / "universal") if is_converted else copy_of(run, tmp_path)
    assert harness.diff(saved(run), folder).passed
    for file in sorted(folder.glob("*.pt")):
        before = file.read_bytes()
        # A conversion from ZeRO-0 keeps one rank's optimizer in its model file, where no load reads it.
        if tensors_in(torch.load(file, weights_only=False)) if "layer" in file.name or not is_converted else ():
            for index in (0, -1):
                rewrite(file, lambda content, index=index: spoil(content, index))
                assert is_noticed(saved(run), folder), file.name
                file.write_bytes(before)
        file.unlink()
        assert is_noticed(saved(run), folder), file.name
        file.write_bytes(before)


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("experts-zero2", EXPERT(3)),
        ("experts-zero0-fixed", EP_OPTIMIZER(1)),
        ("mixtral-zero0-bf16", EP_OPTIMIZER(1)),
        ("pipeline-zero1", LAYER(5)),
        ("pipeline-zero0-fixed", LAYER(3)),
        ("pipeline-zero1", shard(1, 1)),
    ],
)
def test_a_missing_file_is_named(run, name, tmp_path):
    (copy_of(run, tmp_path) / name).unlink()
    assert f"{name}: the file is missing" in refusal(tmp_path / "global_step3")


@pytest.mark.parametrize(
    ("run", "name", "cause"),
    [
        ("experts-zero2", EXPERT(2), f"are not those in {EXPERT(2)}"),
        ("experts-zero0-fixed", EP_OPTIMIZER(1), "of EP rank 1 of 2 at step 2"),
        ("pipeline-zero1", LAYER(5), f"are not those in {LAYER(5)}"),
        ("pipeline-zero1", "mp_rank_01_model_states.pt", "its step and"),
    ],
)
def test_a_file_of_an_earlier_step_is_refused(run, name, cause, tmp_path):
    source = copy_of(run, tmp_path)
    shutil.copy(saved(run, 2) / name, source)
    assert cause in refusal(source)


@pytest.mark.parametrize(
    ("run", "first", "second"),
    [("experts-zero2", EXPERT(0), EXPERT(3)), ("mixtral-zero2", EXPERT(1), EXPERT(2))],
)
def test_two_experts_files_that_were_swapped_are_refused(run, first, second, tmp_path):
    source = copy_of(run, tmp_path)
    shutil.copy(saved(run) / first, source / second)
    shutil.copy(saved(run) / second, source / first)
    assert re.search("another part of the model|not of expert|not the file of that", refusal(source))


def moment(content, key="base_optimizer_state"):
    saved = content["optimizer"] if "optimizer" in content else content["optimizer_state_dict"][key]
    return saved["state"][0]["exp_avg"]


@pytest.mark.parametrize(
    ("run", "name", "change", "cause"),
    [
        ("pipeline-zero1", shard(0, 1), lambda content: moment(content).add_(1), "'exp_avg' of tied_modules.twice"),
        ("pipeline-zero0-fixed", LAYER(4), spoil, "its copy of tied_modules.twice.weight differs"),
        ("experts-zero0-fixed", EP_OPTIMIZER(1), lambda content: moment(content).add_(1), "'exp_avg' of up.weight"),
        (
            "mixtral-zero2",
            MODEL,
            lambda content: content["module"]["model.layers.0.mlp.gate.gate.weight"].add_(1),
            "to which it is tied",
        ),
    ],
)
def test_copies_that_differ_are_refused(run, name, change, cause, tmp_path):
    source = copy_of(run, tmp_path)
    rewrite(source / name, change)
    assert cause in refusal(source)


def with_tp(content):
    content["checkpoint_parallel_dimensions"]["tp_degree"] = 2


def at_two_degrees(content):
    content["ds_autoep_layers"].append(content["ds_autoep_layers"][0] | {"ep_size": 1})
    content["num_experts"] *= 2


@pytest.mark.parametrize(
    ("run", "change", "layout"),
    [
        ("experts-zero2", with_tp, "experts together with TP or a pipeline"),
        ("pipeline-zero1", lambda content: content.update(mp_world_size=4), "a pipeline together with TP"),
        ("mixtral-zero2", at_two_degrees, "experts of several EP degrees"),
        ("mixtral-zero2", lambda content: content["num_experts"].append(2), "AutoEP beside MoE layers"),
        (
            "mixtral-zero2",
            lambda content: content["ds_autoep_layers"][0]["expert_placement"]["ranks"][0]["experts"].reverse(),
            "experts that are not placed in order",
        ),
        ("experts-zero2", lambda content: content.pop("num_experts"), "neither MoE's nor AutoEP's"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused_by_name(run, change, layout, tmp_path):
    source = copy_of(run, tmp_path)
    rewrite(source / MODEL, change)
    assert layout in (cause := refusal(source))
    assert "ds_to_universal" not in cause


def test_experts_on_other_ranks_than_the_config_says_are_refused(tmp_path):
    source = copy_of("experts-zero2", tmp_path)
    rewrite(source / MODEL, lambda content: content["ds_config"].update(use_data_before_expert_parallelism=True))
    assert "its weights of mix.deepspeed_moe" in refusal(source)


def test_a_stock_pipeline_of_zero0_can_be_compared_and_not_converted(tmp_path):
    source = copy_of("pipeline-zero0", tmp_path)
    assert "saves optimizer state by number" in refusal(source)
    assert harness.diff(saved("pipeline-zero0"), source).passed
    rewrite(source / "mp_rank_01_model_states.pt", lambda content: moment(content).add_(1))
    (difference,) = harness.diff(saved("pipeline-zero0"), source).differences
    assert (difference.param, difference.state) == ("<tensor 0 of the optimizer> on stage 1", "exp_avg")


@pytest.mark.parametrize("run", ["experts-zero2", "mixtral-zero2", "pipeline-zero1"])
def test_a_conversion_is_replaced_unless_a_file_was_saved_over(run, tmp_path):
    output = harness.convert(saved(run), tmp_path / "universal")
    before = contents(output)
    assert contents(harness.convert(saved(run), output)) == before
    rewrite(file := next(output.glob("layer_0*")), lambda content: content.update(mine=1))
    with pytest.raises(CheckpointError, match=file.name):
        harness.convert(saved(run), output)


def test_the_stock_converters_folder_of_autoep_is_replaced(tmp_path):
    output = shutil.copytree(run_folder("mixtral-zero2") / "stock", tmp_path / "universal")
    assert harness.diff(harness.convert(saved("mixtral-zero2"), output), saved("mixtral-zero2")).passed


def test_the_notes_by_which_the_stock_loader_divides_experts_are_written_and_compared(tmp_path):
    output = harness.convert(saved("mixtral-zero2"), tmp_path / "universal")
    file = output / "zero/model.layers.0.mlp.experts.w2/exp_avg.pt"
    content = torch.load(file, weights_only=True)
    assert (content["param"].shape, content["is_expert_param"], content["ep_num_experts"]) == ((4, 8, 4), True, 4)
    rewrite(file, lambda content: content.pop("is_expert_param"))
    assert [found.state for found in harness.diff(saved("mixtral-zero2"), output).differences] == ["is_expert_param"]


@pytest.mark.parametrize("run", RUNS)
def test_any_run_of_elements_is_that_of_the_whole(run):
    checkpoint = open_checkpoint(saved(run))
    for key in checkpoint.runs:
        whole = checkpoint.read(key).reshape(-1)
        fetch = checkpoint.fetcher(key, lambda tensor: tensor.read())
        for start, stop in ((0, len(whole)), (len(whole) // 3, len(whole) - 1), (len(whole) // 2, len(whole))):
            assert torch.equal(fetch(start, stop), whole[start:stop]), key


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("experts-zero2", ("ZeRO-2 DP4 TP1 EP2 in", "deepspeed_experts.3.weight [5, 5]")),
        ("mixtral-zero3", ("ZeRO-3 DP4 TP1 EP2 in", "experts.w1 [4, 4, 8]")),
        ("pipeline-zero0-bf16", ("ZeRO-0 DP2 TP1 PP2 in bf16", "tied_modules.twice.weight [5, 5]", "frozen:\n  - 3.")),
    ],
)
def test_inspect(command, run, words):
    status, output = command("inspect", "--all", saved(run))
    assert status == 0
    assert [own for own in words if own not in output] == []
