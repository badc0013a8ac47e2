"""What is found of a script's state, given the objects that the hooks saw it make."""

import types

import pytest
import torch

from harness.drivers.script import digests, saves
from harness.drivers.script.census import Census
from harness.drivers.script.passes import Forward


class Lookahead:
    def __init__(self, optimizer, weight):
        self.optimizer, self.state = optimizer, {weight: {"slow": weight.detach().clone()}}

    def state_dict(self):
        raise AssertionError("its state is read where it lies")


class WeightEMA:
    def __init__(self, weight):
        self.shadow = [weight.detach().clone()]

    def state_dict(self):
        return {"shadow": self.shadow}


class UnsavedEMA:
    def __init__(self, model):
        self.model, self.decay, self.smoothed_loss = model, 0.9, torch.ones(())
        self.shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self.backup = dict(self.shadow)


class PlateauScheduler:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {"bad_epochs": 2}


@pytest.fixture
def model():
    return torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters())


@pytest.fixture
def census(model, optimizer):
    census = Census()
    census.add(model)
    census.add(optimizer)
    return census


def test_objects_of_the_scripts_own_classes_are_found(census, model, optimizer):
    lookahead, average = Lookahead(optimizer, model.weight), WeightEMA(model.weight)
    scheduler = PlateauScheduler(optimizer)
    values = {piece.key: piece.value for piece in census.state(0)}
    assert values["weight", "slow"].data_ptr() == lookahead.state[model.weight]["slow"].data_ptr()
    assert values["WeightEMA: shadow.0", "frozen"].data_ptr() == average.shadow[0].data_ptr()
    assert [value for (_, state), value in values.items() if state == "bad_epochs"] == [
        *scheduler.state_dict().values()
    ]


def test_an_average_that_cannot_be_saved_is_found(census, model):
    average = UnsavedEMA(model)
    found = [piece.key[0] for piece in census.state(0) if piece.key[0].startswith("UnsavedEMA")]
    assert found == [f"UnsavedEMA: shadow.{name}" for name in average.shadow]


def test_a_batch_in_an_object_of_its_own_is_seen(model):
    batch = types.SimpleNamespace(store={"images": torch.zeros(2, 3)}, model=model)
    before = Forward.of(model, [(batch,), {}])
    batch.store["images"][1] = 1
    after = Forward.of(model, [(batch,), {}])
    assert (before.inputs != after.inputs, before.samples[0] == after.samples[0]) == (True, True)
    assert Forward.of(model, [("only text",), {}]).inputs == ""


def test_averages_that_cannot_be_told_apart_are_named(census, model):
    averages = [WeightEMA(model.weight), WeightEMA(model.bias)]
    assert not [piece for piece in census.state(0) if type(averages[0]).__name__ in piece.key[0]]
    assert census.left_out() == ["WeightEMA: there are several, which cannot be told apart"]


def test_a_model_with_a_layer_that_has_no_values_is_named(census):
    teacher = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyLinear(2))
    census.add(teacher)
    assert census.left_out() == ["Sequential's buffers and frozen weights: some of its tensors have no values"]


def test_a_channels_last_weight_is_not_copied_and_has_the_same_digest(census, model):
    state = census.state(0)
    assert {piece.key: piece.value for piece in state}["weight", "fp32"].data_ptr() == model.weight.data_ptr()
    before = digests.of_state(state)
    model.to(memory_format=torch.contiguous_format)
    assert digests.of_state(census.state(0)) == before


def test_a_save_is_known_to_a_rank_only_between_the_same_two_updates(tmp_path):
    (out := tmp_path / "out").mkdir()
    fast, slow = saves.Lookout(out, tmp_path), saves.Lookout(out, tmp_path)
    for lookout in (slow, fast, fast):
        lookout.begin_after_an_update()
    (out / "train.log").write_text("a log is no save")
    fast.look()
    assert not fast.has_any_rank_seen_one
    torch.save({}, out / "last")
    fast.look()
    assert not slow.has_any_rank_seen_one
    slow.begin_after_an_update()
    assert slow.has_any_rank_seen_one
