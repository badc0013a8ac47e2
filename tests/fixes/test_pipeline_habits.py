"""What real scripts do around pipelines and experts: partly tied layers, own schedulers, and their own client state."""

import pytest
import torch
import torch.distributed as dist
from parallel_runs import WIDTH, squared_error, step
from plain_training import config, on_ranks, warnings_of_fixes
from torch import nn

import harness
import harness.fixes

pytestmark = pytest.mark.nightly


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.randn(WIDTH))

    def forward(self, inputs):
        return inputs @ self.words + self.positions


def as_head(embedding, stream):
    return stream @ embedding.words.T


def tied_layers(first_call=None):
    from deepspeed.pipe import TiedLayerSpec

    first, last = (
        TiedLayerSpec("embed", Embedding, tied_weight_attr="words", forward_fn=call) for call in (first_call, as_head)
    )
    return [first, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), last]


def pipeline(layers, stages, zero, scheduler=None, **sections):
    """The vectors and the matrices are a group each."""
    import deepspeed

    model = deepspeed.PipelineModule(layers, stages, loss_fn=squared_error, partition_method="uniform")
    rates = {1: 0.003, 2: 0.02}
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim], "lr": lr} for ndim, lr in rates.items()]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]])
    settings, schedule = config(zero, None, **sections), scheduler and scheduler(optimizer)
    return deepspeed.initialize(model=model, config=settings, optimizer=optimizer, lr_scheduler=schedule)[0]


def move_a_partly_tied_layer(folder, zero, sections):
    harness.fixes.apply()
    engine = pipeline(tied_layers(), 2, zero, **sections)
    step(engine)
    step(engine)
    engine.save_checkpoint(folder, tag="two")
    moved = pipeline(tied_layers(), 1, zero, **sections)
    moved.load_checkpoint(str(folder))
    moved.save_checkpoint(folder, tag="one")
    return [own.module.tied_modules.embed.positions.tolist() for own in (engine, moved)]


@pytest.mark.parametrize(("zero", "sections"), [(0, {}), (0, {"bf16": {"enabled": True}}), (1, {})])
def test_a_copy_that_no_stage_computes_with_is_left_out_and_named(session, tmp_path, zero, sections):
    saved, loaded = on_ranks(session, move_a_partly_tied_layer, tmp_path, zero, sections)
    assert saved == loaded
    for other in (tmp_path / "one", harness.convert(tmp_path / "two", tmp_path / "universal")):
        comparison = harness.diff(tmp_path / "two", other)
        assert comparison.differences == []
        assert "stage 1's copy of tied_modules.embed.positions" in " ".join(comparison.not_compared)


def warnings_of_a_layer_without_a_file(folder):
    harness.fixes.apply("direct")
    engine = pipeline(tied_layers(Embedding.forward), 2, 0)
    with warnings_of_fixes() as at_save:
        engine.save_checkpoint(folder)
    with warnings_of_fixes() as at_load:
        engine.load_checkpoint(str(folder))
    return at_save, at_load


def test_a_tied_layer_that_deepspeed_never_saves_is_named(session, tmp_path):
    for warned in on_ranks(session, warnings_of_a_layer_without_a_file, tmp_path):
        assert "neither saves nor loads tied_modules.embed.words" in warned[0]


class OwnSchedule:
    def __init__(self, optimizer):
        self.optimizer, self.steps, self.milestones = optimizer, 0, [1, 2]
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.steps += 1
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=False):
            group["lr"] = peak / 2 ** sum(self.steps >= milestone for milestone in self.milestones)

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def rates_after_a_move(folder):
    harness.fixes.apply()
    for stages in (1, 2):
        engine = pipeline([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)], stages, 0, OwnSchedule)
        engine.load_checkpoint(str(folder))
        step(engine)
        engine.save_checkpoint(folder)
    by_stage = [None, None]
    dist.all_gather_object(by_stage, [group["lr"] for group in engine.optimizer.param_groups])
    return by_stage


def test_the_lists_of_a_scripts_own_scheduler_follow_their_groups(session, tmp_path):
    assert on_ranks(session, rates_after_a_move, tmp_path) == [[0.003 / 4, 0.02 / 4], [0.02 / 4]]


def save_and_load_dense(folder):
    import deepspeed

    harness.fixes.apply()
    model = nn.Linear(WIDTH, WIDTH)
    engine = deepspeed.initialize(model=model, config=config(1, None), optimizer=torch.optim.AdamW(model.parameters()))[
        0
    ]
    step(engine)
    engine.save_checkpoint(folder, tag="step", client_state={"num_experts": [1]})
    return engine.load_checkpoint(str(folder))[1]["num_experts"]


def test_a_clients_number_of_experts_makes_no_mixture(session, tmp_path):
    assert on_ranks(session, save_and_load_dense, tmp_path, ranks=1) == [1]
    assert harness.diff(tmp_path / "step", harness.convert(tmp_path / "step", tmp_path / "universal")).passed


def snapshots_around_a_move(folder, zero):
    harness.fixes.apply()
    engine = pipeline(tied_layers(), 2, zero)
    step(engine)
    engine.save_checkpoint(folder)
    resumed = [pipeline(tied_layers(), stages, zero) for stages in (2, 1)]
    for own in resumed:
        own.load_checkpoint(str(folder))
    return [harness.snapshot(own) for own in (engine, *resumed)]


@pytest.mark.parametrize("zero", [0, 1])
def test_a_snapshot_leaves_that_copy_out_too(session, tmp_path, zero):
    saved, *resumed = on_ranks(session, snapshots_around_a_move, tmp_path, zero)
    assert saved["tied_modules.embed.positions", "exp_avg"].any()
    for own in resumed:
        with pytest.warns(UserWarning, match="stage 1's copy of tied_modules.embed.positions"):
            harness.assert_same_state(saved, own)


def move_frozen_ends(folder, are_tied_at_first):
    """The save is stock DeepSpeed's, which does not say that the two ends are one layer."""
    from deepspeed.pipe import TiedLayerSpec

    def frozen(*_):
        return nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)

    def layers(are_tied):
        ends = [TiedLayerSpec("ends", nn.Linear) if are_tied else frozen() for _ in range(2)]
        for end in ends if are_tied else ():
            end.build = frozen
        return [ends[0], nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), ends[1]]

    engine = pipeline(layers(are_tied_at_first), 1, 1)
    step(engine)
    engine.save_checkpoint(folder)
    harness.fixes.apply()
    moved = pipeline(layers(are_tied=True), 2, 1)
    try:
        moved.load_checkpoint(str(folder))
    except harness.CheckpointError as error:
        return str(error)
    return torch.equal(*(own.module.tied_modules.ends.weight for own in (engine, moved)))


def test_a_frozen_tied_layer_moves_only_if_its_files_are_the_same(session, tmp_path):
    assert on_ranks(session, move_frozen_ends, tmp_path / "tied", True) is True
    assert "3.weight, which the model does not have" in on_ranks(session, move_frozen_ends, tmp_path / "apart", False)
