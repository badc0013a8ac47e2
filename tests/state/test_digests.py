"""A digest stands for a tensor's bits, however ranks split the tensor and whichever of them write it down."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.state.compare import compare_values
from harness.state.digests import digest_of_part, digest_of_tensor, joined
from harness.state.large import LargeTensor
from harness.state.names import MASTER, WORKING
from harness.state.pieces import Piece
from harness.state.records import RecordWriter, read_moment
from harness.state.snapshot import Region

KEY = ("weight", "exp_avg")
VALUES = torch.randn(200, 100, generator=torch.Generator().manual_seed(0))


def nudged(tensor, position):
    copy = tensor.clone()
    copy.view(-1).view(torch.int32)[position] ^= 1
    return copy


def by_digest(tensor):
    return LargeTensor.of(tensor, None)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 20000) | st.sampled_from([4095, 4096, 4097, 8192]), max_size=6), st.integers(0, 19999))
def test_any_split_gives_the_same_digest_and_any_bit_changes_it(cuts, position):
    def in_parts(tensor):
        edges = itertools.pairwise([0, *sorted(cuts), 20000])
        return joined([digest_of_part(tensor.view(-1)[start:stop], start) for start, stop in edges], (200, 100))

    assert in_parts(VALUES) == digest_of_tensor(VALUES)
    assert in_parts(nudged(VALUES, position)) != digest_of_tensor(VALUES)
    with_nan = VALUES.clone()
    with_nan.view(-1)[position] = torch.nan
    assert in_parts(with_nan).has_nan


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (VALUES.bfloat16(), VALUES.bfloat16().float()),
        (VALUES, VALUES.double()),
        (VALUES, VALUES.bfloat16()),
        (VALUES.double() / 3, (VALUES.double() / 3).float()),
        (VALUES.double() / 3, VALUES.double() / 3),
        (VALUES, VALUES.view(100, 200)),
        (VALUES, VALUES.view(-1).roll(4096).view(200, 100)),
        (VALUES[:, :32].view(200, 32).repeat(2, 1), VALUES[:, :32].flip(0).repeat(2, 1)),
        (torch.zeros(18000), -torch.zeros(18000)),
        (torch.tensor([torch.inf, -torch.inf] * 8000), torch.tensor([torch.inf, -torch.inf] * 8000)),
        (torch.full((12000,), torch.nan), torch.full((12000,), torch.nan)),
        (torch.arange(18000), torch.arange(18000).float()),
        (torch.arange(18000) + 2**40, torch.arange(18000).roll(1) + 2**40),
    ],
)
def test_digests_agree_just_where_the_values_do(expected, actual):
    passed = compare_values(KEY, expected, actual).passed
    assert compare_values(KEY, by_digest(expected), by_digest(actual)).passed == passed
    assert compare_values(KEY, by_digest(expected), actual).passed == passed


def assembled(folder, *ranks, as_digest=lambda piece: True):
    """Each rank is a list of (tensor, start, stop)."""
    for rank, stretches in enumerate(ranks):
        pieces = [Piece(KEY, whole.view(-1)[a:b], Region(rank, a, b - a), (200, 100)) for whole, a, b in stretches]
        RecordWriter(folder, rank, large_bytes=64).finish(1, pieces, as_digest)
    return read_moment(folder, 1, len(ranks)).state


@pytest.mark.parametrize("as_digest", [lambda piece: True, lambda piece: False, lambda piece: piece.region.rank > 0])
def test_files_and_digests_assemble_alike(tmp_path, as_digest):
    def conflicts(*ranks):
        state = assembled(tmp_path, *ranks, as_digest=as_digest)
        return [found.kind for found in state.conflicts], state.values[KEY].digest == digest_of_tensor(VALUES)

    whole, wrong = (VALUES, 0, 20000), (nudged(VALUES, 7), 0, 20000)
    assert conflicts([(VALUES, 0, 2500)], [(VALUES, 2500, 19995)], [(VALUES, 19995, 20000)]) == ([], True)
    assert conflicts([whole], [whole], [whole]) == ([], True)
    assert conflicts([whole], [whole], [wrong]) == (["copies"], True)
    assert conflicts([(VALUES, 0, 2500), whole], [(VALUES, 2500, 20000), wrong]) == (["copies"], True)
    assert conflicts([(VALUES, 0, 2500)], [(VALUES, 2600, 20000)]) == (["missing"], False)


@pytest.mark.parametrize(
    ("working", "files", "conflicts"),
    [
        ((VALUES, VALUES), 2, []),
        ((nudged(VALUES, 15000), nudged(VALUES, 15000)), 3, []),
        ((VALUES, nudged(VALUES, 7)), 2, ["copies"]),
    ],
)
def test_working_weights_are_written_only_where_they_are_not_the_masters(tmp_path, working, files, conflicts):
    for rank, start in enumerate((0, 10000)):
        pieces = [
            Piece(("w", MASTER), VALUES.view(-1)[start : start + 10000], Region(rank, start, 10000), (200, 100)),
            Piece(("w", WORKING), working[rank].view(-1), Region(rank, 0, 20000), (200, 100)),
        ]
        writer = RecordWriter(tmp_path, rank, large_bytes=64)
        writer.finish(1, writer.sharing_weights(pieces, lambda name: True))
    state = read_moment(tmp_path, 1, 2).state
    assert torch.equal(state["w", WORKING], working[0])
    assert torch.equal(state["w", MASTER], VALUES)
    assert [found.kind for found in state.conflicts] == conflicts
    assert len(list(tmp_path.rglob("*.safetensors"))) == files


def test_a_dropped_tensor_still_compares_and_a_kept_one_gives_the_element(tmp_path):
    state = assembled(tmp_path, [(VALUES, 0, 2500)], [(VALUES, 2500, 20000)], as_digest=lambda piece: False)
    assert state.drop(keep={"weight"}) == []
    assert compare_values(KEY, state.values[KEY], nudged(VALUES, 4321)).differences[0].index == [43, 21]
    assert set(state.drop()) == set(tmp_path.rglob("*.safetensors"))
    assert compare_values(KEY, state.values[KEY], VALUES).passed
    assert compare_values(KEY, state.values[KEY], nudged(VALUES, 4321)).differences[0].index == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_each_nan_of_a_frozen_tensor_is_a_code_of_its_own(dtype):
    words = torch.int16 if dtype.itemsize == 2 else torch.int8
    codes = torch.arange(torch.iinfo(words).min, torch.iinfo(words).max + 1).to(words).view(dtype)
    nans = codes.view(words)[codes.float().isnan()]
    for length in (1, 4096):
        assert len({digest_of_tensor(nan.repeat(length).view(dtype)) for nan in nans}) == len(nans)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("length", [0, 1, 6, 5000])
def test_a_strided_view_stands_for_its_elements(tmp_path, dtype, length):
    """Such as `labels[rank::ranks]`. torch calls it contiguous once it has at most one element."""
    view = (VALUES.view(-1).double() * 1000.1).to(dtype)[::2][:length]
    packed = torch.tensor(view.tolist(), dtype=dtype)
    assert digest_of_tensor(view) == digest_of_tensor(packed)
    RecordWriter(tmp_path, 0).finish("saved", [Piece(KEY, view, Region(0))])
    assert torch.equal(read_moment(tmp_path, "saved", 1).state[KEY], packed)
