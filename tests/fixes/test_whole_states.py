"""State that is not element-wise: it moves exactly between engines that step whole parameters, and nowhere else."""

import pkgutil

import pytest
import torch
from plain_training import Model, config, initialize, on_ranks, train, weights
from torch import nn

import harness.fixes
from harness.formats.reading import open_checkpoint
from harness.formats.summary import summarise

ASSORTED, NARROW = "assorted_states:Assorted", "assorted_states:Narrow"
ADAFACTORS = ["torch.optim:Adafactor", pytest.param("transformers.optimization:Adafactor", marks=pytest.mark.nightly)]
PACKAGES = [
    pytest.param(name, marks=pytest.mark.nightly)
    for name in ("bitsandbytes.optim:AdamW8bit", "torchao.optim:AdamW8bit", "pytorch_optimizer:SOAP")
]
PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}}


def build(name, stage, seed, precision="fp32", model=None, **settings):
    harness.fixes.apply()
    model = model or Model(seed, hidden=1024 if "8bit" in name else 12)  # they quantise only large tensors
    optimizer = pkgutil.resolve_name(name)(model.parameters())
    return initialize(config(stage, None, **settings, **PRECISIONS[precision]), model, optimizer=optimizer)


def saved_by(name, stage, folder, **keywords):
    engine = build(name, stage, 0, **keywords)
    train(engine, 3)
    engine.save_checkpoint(folder)
    return engine


def types_of(snapshot):
    return {key: getattr(value, "dtype", type(value)) for key, value in snapshot.values.items()}


def optimizers_part(snapshot):
    kept = {key: value for key, value in snapshot.values.items() if key[0][0] != "<" and key[1] != "working"}
    return type(snapshot)(kept)


def assert_same_part(expected, actual):
    harness.assert_same_state(optimizers_part(expected), optimizers_part(actual))
    assert types_of(optimizers_part(expected)) == types_of(optimizers_part(actual))


def move_between_whole_parameters(name, precision, folder):
    first = saved_by(name, 0, folder, precision=precision)
    state, converted = harness.snapshot(first), harness.convert(folder, folder / "converted")
    harness.assert_same_state(optimizers_part(state), optimizers_part(open_checkpoint(converted).snapshot()))
    comparison = harness.diff(folder / "global_step3", converted)
    assert (comparison.passed, comparison.not_compared) == (True, [])
    resumed = build(name, 0, 1, precision, universal=True)
    resumed.load_checkpoint(folder)
    assert_same_part(state, harness.snapshot(resumed))
    widened = build(name, 0, 1, "fp32" if precision == "bf16" else "bf16")  # which DeepSpeed cannot load itself
    widened.load_checkpoint(folder)
    assert_same_part(state, harness.snapshot(widened))
    for engine in (first, resumed):
        train(engine, 2)
    assert torch.equal(weights(resumed), weights(first))


def skip_without_package(name):
    if name != ASSORTED:
        pytest.importorskip(name.partition(":")[0])


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.nightly)])
@pytest.mark.parametrize("name", [ASSORTED, *ADAFACTORS, *PACKAGES])
def test_it_moves_exactly_between_engines_of_zero0(session, tmp_path, name, precision):
    skip_without_package(name)
    on_ranks(session, move_between_whole_parameters, name, precision, tmp_path, ranks=1)


def refused_move(engine, folder):
    """The message. Nothing may have changed, and the weights alone must then load."""
    before = harness.snapshot(engine)
    with pytest.raises(harness.CheckpointError) as raised:
        engine.load_checkpoint(folder)
    harness.assert_same_state(before, harness.snapshot(engine))
    engine.load_checkpoint(folder, load_optimizer_states=False)
    return str(raised.value), weights(engine)


def refused_moves(name, source, target, folder):
    expected = weights(saved_by(name, source, folder))
    message, loaded = refused_move(build(name, target, 1), folder)
    assert torch.equal(loaded, expected)
    try:
        harness.convert(folder, folder / "converted")
    except harness.CheckpointError as error:
        assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["global_step3"]
        return message, str(error)
    return message, refused_move(build(name, target, 1, universal=True), folder)[0]


@pytest.mark.parametrize(
    ("name", "source", "target", "cause"),
    [
        ("torch.optim:Adafactor", 0, 2, "'row_var' of first.weight belongs to the whole parameter, and ZeRO-2 hands"),
        ("torch.optim:Adafactor", 2, 0, "'variance' of first.weight is Adafactor's for a flat partition of ZeRO-2"),
        (ASSORTED, 3, 0, "state 'scaled' of group 0 is an object of the optimizer's own"),
        pytest.param("transformers.optimization:Adafactor", 3, 0, "is Adafactor's", marks=pytest.mark.nightly),
        pytest.param("bitsandbytes.optim:AdamW8bit", 2, 3, "is not understood", marks=pytest.mark.nightly),
        pytest.param("torchao.optim:AdamW8bit", 0, 3, "'exp_avg' of first.weight belongs", marks=pytest.mark.nightly),
    ],
)
def test_a_move_that_cannot_keep_it_is_refused_by_name(session, tmp_path, name, source, target, cause):
    skip_without_package(name)
    for message in on_ranks(session, refused_moves, name, source, target, tmp_path, ranks=1):
        assert cause in message


def only_square_matrices():
    model = Model(hidden=7)
    model.norm.requires_grad_(False)
    model.first, model.last = nn.Linear(7, 7, bias=False), model.last.requires_grad_(False)
    return model


def move_a_square_preconditioner(folder):
    engines = []
    for stage in (0, 2):
        model = only_square_matrices()
        optimizer = pkgutil.resolve_name("assorted_states:Square")([model.first.weight])
        harness.fixes.apply()
        engines.append(initialize(config(stage, None), model, optimizer=optimizer))
    train(engines[0], 2)
    engines[0].save_checkpoint(folder)
    return refused_move(engines[1], folder)[0]


def test_a_preconditioner_that_has_its_weights_shape_is_not_cut_up(session, tmp_path):
    message = on_ranks(session, move_a_square_preconditioner, tmp_path, ranks=1)
    assert "state 'left' of first.weight belongs to the whole parameter" in message


def move_narrow_states(folder):
    state = harness.snapshot(saved_by(NARROW, 2, folder))
    resumed = build(NARROW, 3, 1)
    resumed.load_checkpoint(folder)
    assert_same_part(state, harness.snapshot(resumed))


def test_an_elementwise_state_keeps_its_own_type_at_any_layout(session, tmp_path):
    on_ranks(session, move_narrow_states, tmp_path)


def save_with_each_change(stage, folder, fixes):
    def one_ulp_up(tensor):
        tensor.view(-1)[0] = tensor.view(-1)[0].nextafter(tensor.new_tensor(1e9))

    changes = {
        "nothing": lambda state: None,
        "nested.sums.0": lambda state: one_ulp_up(state["nested"]["sums"][0]),
        "nested.seen": lambda state: state["nested"].update(seen=state["nested"]["seen"].int()),
        "box.count": lambda state: setattr(state["box"], "count", 9),
        "scaled.attributes.scale": lambda state: setattr(state["scaled"], "scale", 9.0),
        "votes": lambda state: state.update(votes=state["votes"].float()),
        "box.total": lambda state: state["box"].total.view(-1)[:1].fill_(torch.nan),
    }
    for name, change in {"first": changes["nothing"], **changes}.items():
        engine = build(ASSORTED, stage, 0)
        harness.fixes.revert([] if fixes else "all")
        harness.fixes.apply("state-attributes")  # or 0.20.4 leaves the scale out of the file
        train(engine)
        change(next(iter(engine.basic_optimizer.state.values())))
        engine.save_checkpoint(folder / name)
    return list(changes)[1:]


@pytest.mark.parametrize(
    ("stage", "ranks", "fixes", "owner"),
    [
        (0, 1, True, "first.weight"),
        (0, 1, False, "<tensor 0 of the optimizer>"),
        (2, 2, False, "<partition of group 0 on DP rank 0>"),
        pytest.param(3, 2, True, "<partition of sub-group 0 on DP rank 0>", marks=pytest.mark.nightly),
    ],
)
def test_diff_and_inspect_read_all_of_it(session, tmp_path, stage, ranks, fixes, owner):
    parts = on_ranks(session, save_with_each_change, stage, tmp_path, fixes, ranks=ranks)
    equal = harness.diff(tmp_path / "first", tmp_path / "nothing")
    assert (equal.passed, equal.not_compared) == (True, [])
    for part in parts:
        differences = harness.diff(tmp_path / "first", tmp_path / part).differences
        assert {found.state for found in differences} == {part}
        assert part == "votes" or owner in {found.param for found in differences}
    assert not harness.diff(tmp_path / "box.total", tmp_path / "box.total").passed
    summary = summarise(tmp_path / "first")
    listed = {own["name"]: own["states"] for own in (*summary["other_states"], *summary["groups"][0]["parameters"])}
    assert {"scaled", "box", "nested"} <= set(listed[owner])
    assert (summary["immovable"] is None) == (owner == "first.weight")


def lose_an_attribute():
    engine = build(ASSORTED, 2, 0)
    train(engine)
    before = harness.snapshot(engine)
    del next(iter(engine.basic_optimizer.state.values()))["scaled"].scale
    with pytest.raises(AssertionError) as failure:
        harness.assert_same_state(before, harness.snapshot(engine))
    return str(failure.value)


def test_a_snapshot_has_the_attributes_of_a_tensor_subclass(session):
    assert "scaled.attributes: missing" in on_ranks(session, lose_an_attribute, ranks=1)
