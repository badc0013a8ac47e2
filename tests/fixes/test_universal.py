"""The universal loader, as a plain training script uses it."""

import shutil
import warnings

import pytest
import torch
from plain_training import ADAMW, Model, config, convert_with_stock, initialize, on_ranks, train, weights
from torch import nn

import harness.fixes

WARMUP = {"type": "WarmupCosineLR", "params": {"total_num_steps": 10, "warmup_num_steps": 2}}
CLIENT_STATE = {"epoch": 3, "seen": torch.arange(4)}


def save(folder, stage=2, fixes="all", **settings):
    harness.fixes.apply(fixes)
    engine = initialize(config(stage, scheduler=WARMUP, **settings))
    train(engine, 3)
    engine.save_checkpoint(folder, client_state=dict(CLIENT_STATE))
    return harness.snapshot(engine)


@pytest.fixture(scope="module")
def saved(session, tmp_path_factory):
    """A converted Muon run, under a name that is a glob pattern, and its state."""
    folder = tmp_path_factory.mktemp("saved") / "run [1]"
    state = on_ranks(session, save, folder)
    harness.convert(folder, folder / "converted[*]")
    return folder, state


def resume(folder, stage, settings=None, **keywords):
    harness.fixes.apply()
    engine = initialize(config(stage, universal=True, scheduler=WARMUP, **settings or {}), Model(seed=1))
    _, client_state = engine.load_checkpoint(folder, **keywords)
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        mapped = [line for line in maps if str(folder) in line]
    return harness.snapshot(engine), client_state, mapped


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_resume_restores_everything_and_keeps_no_file_mapped(session, saved, stage):
    state, client_state, mapped = on_ranks(session, resume, saved[0], stage, ranks=3)
    harness.assert_same_state(saved[1], state)
    assert (client_state["epoch"], client_state["seen"].tolist()) == (3, [0, 1, 2, 3])
    assert not {"optimizer", "optim_roundtrip", "module"} & set(client_state)
    assert mapped == []


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(("keywords", "step"), [({"load_module_only": True}, 0), ({"load_optimizer_states": False}, 3)])
def test_the_weights_load_alone(session, saved, stage, keywords, step):
    state, _, _ = on_ranks(session, resume, saved[0], stage, ranks=1, **keywords)
    assert state["<engine>", "global_steps"] == step
    for name, _ in Model().named_parameters():
        assert torch.equal(state[name, "fp32"], saved[1][name, "fp32"])
        assert torch.equal(state[name, "working"], saved[1][name, "working"])
    assert not any(value.any() for key, value in state.values.items() if key[1] in ("exp_avg", "momentum_buffer"))


@pytest.mark.parametrize("source", [2, 3])
def test_a_folder_from_the_stock_converter_loads_at_either_stage(session, tmp_path, source):
    state = on_ranks(session, save, tmp_path, source, "none", optimizer=ADAMW)
    on_ranks(session, convert_with_stock, tmp_path / "global_step3", tmp_path / "stock", ranks=1)
    for target in (2, 3):
        harness.assert_same_state(state, on_ranks(session, resume, tmp_path, target, {"optimizer": ADAMW}, ranks=1)[0])


def grouped(groups, universal, scheduled=False):
    """`groups` gives each group's rate and layers."""
    harness.fixes.apply()
    model = Model(seed=universal)
    optimizer = torch.optim.AdamW(
        {"lr": lr, "params": [p for layer in layers.split() for p in getattr(model, layer).parameters()]}
        for lr, layers in groups
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step) if scheduled else None
    return initialize(config(2, None, universal=universal), model, optimizer=optimizer, lr_scheduler=scheduler)


def save_grouped(folder, scheduled):
    engine = grouped([(0.01, "first norm"), (0.03, "last")], False, scheduled)
    train(engine, 2)
    engine.save_checkpoint(folder)
    harness.convert(folder, folder / "converted")
    train(engine, 2)
    return weights(engine)


def resume_reordered(folder):
    engine = grouped([(0.5, "last"), (0.5, "norm first")], True)
    engine.load_checkpoint(folder)
    train(engine, 2)
    return weights(engine)


def test_groups_and_their_members_may_be_reordered(session, tmp_path):
    uninterrupted = on_ranks(session, save_grouped, tmp_path, False, ranks=1)
    assert (on_ranks(session, resume_reordered, tmp_path, ranks=1) - uninterrupted).abs().max() < 1e-6


def refusal(engine, folder, **keywords):
    """The message. The engine must be as it was."""
    before = harness.snapshot(engine)
    with pytest.raises(harness.CheckpointError) as raised:
        engine.load_checkpoint(folder, **keywords)
    harness.assert_same_state(before, harness.snapshot(engine))
    return str(raised.value)


def regrouped(folder, groups):
    return refusal(grouped(groups, True, scheduled=True), folder)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([(0.03, "last"), (0.01, "first norm")], "order [1, 0], and the scheduler keeps their rates by position"),
        ([(0.01, "first"), (0.03, "norm last")], "norm.weight and last.weight were in different groups"),
    ],
)
def test_groups_that_cannot_be_matched_are_refused(session, tmp_path, groups, message):
    on_ranks(session, save_grouped, tmp_path, True, ranks=1)
    assert message in on_ranks(session, regrouped, tmp_path, groups, ranks=1)


def changed_model(change):
    model = Model(seed=1, hidden=13 if change == "wider" else 12)
    if change == "larger":
        model.extra = nn.Linear(2, 2)
    if change == "smaller":
        model.last.bias = None
    if change == "tied":
        model.norm.bias = model.first.bias
    return model


def misfit(folder, change, tag=None, fixes="all", **settings):
    harness.fixes.apply(fixes)
    return refusal(initialize(config(2, universal=True, **settings), changed_model(change)), folder, tag=tag)


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        ("wider", {}, "first.weight has the shape [12, 7] there, and [13, 7] in the model"),
        ("larger", {}, "it has no weights for extra.weight"),
        ("smaller", {}, "it has weights for last.bias, which the model does not have"),
        ("tied", {}, "norm.bias was trained on its own, and is now tied"),
        (None, {"tag": "global_step3", "fixes": "universal"}, "this checkpoint has not been converted"),
        (None, {"tag": "absent"}, "absent: no such folder"),
        (None, {"optimizer": ADAMW}, "first.weight and first.bias were in different groups"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_changes(session, saved, change, keywords, message):
    assert message in on_ranks(session, misfit, saved[0], change, ranks=1, **keywords)


def warm_start(folder):
    harness.fixes.apply()
    model = changed_model("larger")
    fresh = weights(model.extra)
    initialize(config(2, universal=True), model).load_checkpoint(
        folder, load_module_strict=False, load_module_only=True
    )
    return weights(model.first), torch.equal(weights(model.extra), fresh)


def test_a_load_that_is_not_strict_leaves_a_new_layer_as_it_is(session, saved):
    first, is_fresh = on_ranks(session, warm_start, saved[0], ranks=1)
    assert is_fresh
    assert torch.equal(first, torch.cat([saved[1][f"first.{name}", "fp32"].view(-1) for name in ("weight", "bias")]))


def restart_after_a_save(folder):
    harness.fixes.apply("universal")
    engine, warned = initialize(config(2, universal=True)), []
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.load_checkpoint(folder)
        warned.append([str(warning.message) for warning in caught if warning.category is RuntimeWarning])
        train(engine)
        engine.save_checkpoint(folder)
    return warned


def test_going_back_to_an_older_conversion_is_warned_of(session, saved, tmp_path):
    first, (second,) = on_ranks(session, restart_after_a_save, shutil.copytree(saved[0], tmp_path / "copy"), ranks=1)
    assert first == []
    assert "is of step 3, and global_step4 was saved since" in second


def test_a_flipped_bit_in_a_universal_checkpoint_is_refused_by_every_rank(session, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    file = folder / "converted[*]" / "zero" / "first.weight" / "fp32.pt"
    content = bytearray(file.read_bytes())
    content[content.index(saved[1]["first.weight", "fp32"].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    assert f"{file}: the file is damaged" in on_ranks(session, misfit, folder, None)


def refusals_by_rank(folder, damage):
    """Only rank 1's partition holds the last layer."""
    harness.fixes.apply()
    if torch.distributed.get_rank() == 0:
        states = folder / "converted" / "zero" / "last.bias"
        if damage == "count":
            torch.save(torch.tensor(7.0), states / "step.pt")
        else:
            torch.save({"param": torch.zeros(2)}, states / f"{damage}.pt")
    messages = [None, None]
    torch.distributed.all_gather_object(messages, refusal(initialize(config(2, ADAMW, universal=True)), folder))
    return messages


@pytest.mark.parametrize(
    ("damage", "message"), [("count", "'step' differs between"), ("fp32", "fp32.pt"), ("exp_avg", "exp_avg.pt")]
)
def test_a_misfit_that_one_rank_sees_is_refused_by_all(session, tmp_path, damage, message):
    on_ranks(session, save, tmp_path, optimizer=ADAMW, ranks=1)
    harness.convert(tmp_path, tmp_path / "converted")
    first, second = on_ranks(session, refusals_by_rank, tmp_path, damage, seconds=60)
    assert first == second
    assert message in first


def resume_a_padded_vocabulary(folder):
    """The stock converter cuts such rows off, and DeepSpeed's loader puts zeros in their place."""
    harness.fixes.apply()
    engine = initialize(config(2, ADAMW))
    train(engine)
    padding = {"original_vocab_size": 4, "vocabulary_parameter_patterns": ["last.weight"]}
    info = {"universal_checkpoint_version": 0.2, **padding}
    engine.save_checkpoint(folder, client_state={"universal_checkpoint_info": info})
    convert_with_stock(folder / "global_step1", folder / "stock")
    resumed = initialize(config(2, ADAMW, universal=True), Model(seed=1))
    with pytest.warns(RuntimeWarning, match="DeepSpeed's own loader is used"):
        resumed.load_checkpoint(folder)
    return engine.module.last.weight.detach(), resumed.module.last.weight.detach()


def test_a_checkpoint_with_its_vocabularys_padding_cut_off_is_left_to_upstream(session, tmp_path):
    saved, resumed = on_ranks(session, resume_a_padded_vocabulary, tmp_path, ranks=1)
    assert torch.equal(resumed, torch.cat([saved[:4], torch.zeros(1, 12)]))


def load_into_sgd(folder):
    save(folder, optimizer=ADAMW)
    harness.convert(src=folder, dst=folder / "converted")
    engine = initialize(
        config(
            2,
            {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}},
            universal=True,
            zero_allow_untested_optimizer=True,
        )
    )
    with pytest.warns(RuntimeWarning) as caught:
        engine.load_checkpoint(folder)
    return [str(warning.message) for warning in caught]


def test_another_optimizers_checkpoint_is_warned_of(session, tmp_path):
    assert any("probably by another optimizer" in text for text in on_ranks(session, load_into_sgd, tmp_path, ranks=1))


def by_the_stock_converter(folder):
    state = save(folder, optimizer=ADAMW)
    convert_with_stock(folder / "global_step3", folder / "converted")
    return state


def test_a_save_with_the_fixes_that_the_stock_converter_converted_is_read_and_replaced(session, tmp_path):
    state = on_ranks(session, by_the_stock_converter, tmp_path, ranks=1)
    assert harness.diff(tmp_path / "global_step3", tmp_path / "converted").passed
    harness.assert_same_state(state, on_ranks(session, resume, tmp_path, 3, {"optimizer": ADAMW}, ranks=1)[0])
    harness.convert(tmp_path / "global_step3", tmp_path / "converted")
    assert not harness.diff(tmp_path / "global_step3", tmp_path / "converted").not_compared
