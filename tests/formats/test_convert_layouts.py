"""What is not understood is refused by name, and what is scaled or copied is mapped."""

import re

import pytest
import torch
from saved_runs import MODEL, assert_holds, copy_of, live_state, refusal, rewrite, run_folder, saved, shard

import harness
from harness.errors import CheckpointError
from harness.formats.reading import open_checkpoint
from harness.formats.tensor_parallel import find_map


def optimizer_state(content, group=0):
    return content["optimizer_state_dict"]["base_optimizer_state"]["state"][group]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("norms", torch.ones(3), "'norms' of group 0 is not understood: its size is 3, where the weights' is 32"),
        ("history", [torch.ones(32)], "state 'history' of group 0 is a list"),
        ("../escape", torch.ones(32), "cannot name a file"),
        ("fp32", torch.ones(32), "cannot name a file"),
    ],
)
def test_a_state_of_another_layout(key, value, cause, tmp_path):
    source = copy_of("zero2", tmp_path)
    for rank in (0, 1):
        rewrite(source / shard(rank), lambda content: optimizer_state(content).update({key: value}))
    assert cause in refusal(source)


def test_a_state_that_one_rank_lacks(tmp_path):
    source = copy_of("zero2", tmp_path)
    rewrite(source / shard(1), lambda content: optimizer_state(content).pop("exp_avg"))
    assert refusal(source).startswith(f"{source / shard(1)}: up.weight has the states")


def test_a_parameters_name_cannot_lead_out_of_the_output(tmp_path):
    source = copy_of("zero2", tmp_path)
    rewrite(source / MODEL, lambda content: content["module"].update({"../../escape": torch.ones(2)}))
    assert "cannot name a folder" in refusal(source)


def test_muons_copies_must_agree_to_the_bit(tmp_path):
    source = copy_of("zero2-muon", tmp_path)
    rewrite(source / shard(1), lambda content: optimizer_state(content)["momentum_buffer"].view(torch.int32)[0].add_(1))
    assert (
        refusal(source) == f"{source / shard(1)}: its copy of 'momentum_buffer' of up.weight differs from {shard(0)}'s"
    )


def test_muons_momentum_in_the_partitions_size_is_not_taken_for_a_partition(tmp_path):
    source = copy_of("zero2-muon", tmp_path)
    rewrite(source / shard(0), lambda content: optimizer_state(content).update(momentum_buffer=torch.ones(22)))
    assert "'momentum_buffer' of group 0 is not understood: its size is 22" in refusal(source)


def test_zero0_without_names_is_refused_where_shapes_repeat(tmp_path):
    assert "save it again after harness.fixes.apply()" in refusal(copy_of("zero0-awkward", tmp_path))


def test_zero0_without_names_is_refused_where_half_precision_weights_are_alike(tmp_path):
    source = copy_of("zero0-awkward-bf16", tmp_path)
    rewrite(source / MODEL, lambda content: content["module"]["still.bias"].copy_(content["module"]["down.bias"]))
    assert "save it again after harness.fixes.apply()" in refusal(source)


def test_a_parameter_frozen_in_mid_run_keeps_its_master_weights_at_zero3(tmp_path):
    source = copy_of("zero3", tmp_path)
    frozen = {"frozen_param_shapes": {"up.bias": torch.Size([8])}, "frozen_param_fragments": {"up.bias": torch.ones(4)}}
    for file in source.glob("*model_states.pt"):
        rewrite(file, lambda content: content.update(frozen))
    assert_holds(harness.convert(source, tmp_path / "universal"), "zero3")


def test_a_universal_checkpoint_is_not_converted_again(tmp_path):
    with pytest.raises(CheckpointError, match="universal checkpoint already"):
        harness.convert(run_folder("zero2") / "stock", tmp_path / "universal")


def test_a_later_format_is_refused(tmp_path):
    output = harness.convert(saved("zero2"), tmp_path / "universal")
    rewrite(output / "zero/optimizer_state.pt", lambda content: content["optim_roundtrip"].update(format=2))
    with pytest.raises(CheckpointError, match="format 2"):
        open_checkpoint(output)


def change_map(source, name, change):
    for file in source.glob("*model_states.pt"):
        rewrite(file, lambda content: change(find_map(content["universal_checkpoint_info"], name).ranks))


def halve_rank_1(ranks):
    ranks[1]["pieces"][0]["scale"] = 0.5


def test_each_state_of_a_scaled_tp_piece_scales_by_its_own_power(tmp_path):
    source, live = copy_of("zero2-tp", tmp_path), live_state("zero2-tp")
    change_map(source, "up.weight", halve_rank_1)
    converted = open_checkpoint(harness.convert(source, tmp_path / "universal"))
    shard_map = find_map(converted.header["universal_checkpoint_info"], "up.weight")
    # Rank 1 holds half of the weight, and so sees twice its gradient.
    for state, factor in {"fp32": 2, "exp_avg": 1 / 2, "exp_avg_sq": 1 / 4}.items():
        held, whole = live["up.weight", state], converted.read(("up.weight", state))
        assert torch.equal(whole, torch.cat([held[:4], held[4:] * factor]))
        assert torch.equal(shard_map.split(whole, 1, state), held[4:].reshape(-1))


def test_a_scaled_state_of_unknown_power_stops_the_conversion(tmp_path):
    source = copy_of("zero1-tp-rprop", tmp_path)
    change_map(source, "up.weight", halve_rank_1)
    assert "state 'step_size' of up.weight: a TP piece is stored scaled by 0.5" in refusal(source)


def test_tp_replicas_must_agree(tmp_path):
    source = copy_of("zero2-tp", tmp_path)
    rewrite(source / shard(1, 1), lambda content: optimizer_state(content, 1)["exp_avg"].mul_(2))
    assert "state 'exp_avg' of down.bias: TP rank 1's copy differs" in refusal(source)


def test_a_map_that_leaves_elements_out(tmp_path):
    source = copy_of("zero2-tp", tmp_path)
    change_map(source, "up.weight", lambda ranks: ranks[1]["pieces"].clear())
    assert "no TP rank holds 20 of its 40 elements" in refusal(source)


def test_tp_without_maps_is_sent_to_the_stock_converter(tmp_path):
    source = copy_of("zero2-tp", tmp_path)
    rewrite(source / MODEL, lambda content: content["universal_checkpoint_info"].pop("affine_map"))
    assert re.search("does not record how TP split it.*ds_to_universal", refusal(source))


@pytest.mark.parametrize("run", ["zero2-muon", "zero3-muon"])
def test_a_checkpoint_that_has_only_the_path_of_its_config_converts(run, tmp_path):
    source = copy_of(run, tmp_path)
    for file in source.glob("*.pt"):
        rewrite(file, lambda content: content.update(ds_config="ds_config.json"))
    assert harness.diff(saved(run), harness.convert(source, tmp_path / "universal")).passed
