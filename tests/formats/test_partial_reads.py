"""A run of a tensor that is read alone is that run of the whole, and the reads together check the file's CRCs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_runs import saved

from harness.errors import CheckpointError
from harness.formats.files import pickles, read_log
from harness.formats.files.stored import fetcher_of, loaded
from harness.formats.reading import open_checkpoint
from harness.formats.tensor_parallel import ShardMap

SIZE = 40
RUNS = st.lists(st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(sorted), max_size=5)


@pytest.mark.parametrize("run", ["zero0-awkward-fixed", "zero2-muon", "zero2-tp", "zero3-sgd-fixed", "zero3-tp-fixed"])
def test_a_run_of_a_real_checkpoint_is_that_of_the_whole(run):
    checkpoint = open_checkpoint(saved(run))
    assert checkpoint.runs
    for key in checkpoint.runs:
        whole = checkpoint.read(key).reshape(-1)
        for start, stop in [(0, len(whole)), (len(whole) // 3, len(whole)), (0, -(-len(whole) // 2))]:
            assert torch.equal(checkpoint.fetcher(key, loaded)(start, stop), whole[start:stop])


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(2, 5), min_size=1, max_size=3), st.data())
def test_a_run_of_a_shard_needs_only_the_rows_that_it_touches(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    views = whole.tensor_split([data.draw(st.integers(1, shape[axis] - 1))], axis)
    shards = [view.contiguous() for view in views]
    ranks = {
        rank: {
            "shard_shape": shard.shape,
            "pieces": [
                {"shape": shard.shape, "source": (view.storage_offset(), view.stride()), "dest": (0, shard.stride())}
            ],
        }
        for rank, (view, shard) in enumerate(zip(views, shards, strict=True))
    }
    shard_map, fetched = ShardMap("weight", {"logical_shape": shape, "ranks": ranks}), []

    def joined(start, stop):
        fetched.extend([start, stop])
        return shard_map.join_part(dict(enumerate(map(fetcher_of, shards))), "fp32", start, stop)

    rank = data.draw(st.integers(0, 1))
    start = data.draw(st.integers(0, shards[rank].numel() - 1))
    stop = data.draw(st.integers(start + 1, shards[rank].numel()))
    due, row = shards[rank].reshape(-1)[start:stop], math.prod(shape[1:])
    assert torch.equal(shard_map.split_part(joined, rank, "fp32", start, stop), due)
    assert due[0] - row < min(fetched) and max(fetched) <= due[-1] + row


@settings(max_examples=100, deadline=None)
@given(st.lists(RUNS, min_size=1, max_size=3), st.none() | st.integers(0, 4 * SIZE - 1))
def test_any_reads_by_any_ranks_find_a_flipped_bit_and_nothing_else(tmp_path_factory, reads, flipped):
    file = tmp_path_factory.getbasetemp() / "partly read.pt"
    torch.save(torch.arange(SIZE, dtype=torch.float32), file)
    stored = pickles.load(file, lazy=True)
    if flipped is not None:
        content = bytearray(file.read_bytes())
        content[stored.start + flipped] ^= 1
        file.write_bytes(content)
    runs = []
    for own in reads:
        log = read_log.ReadLog()
        for start, stop in own:
            log.read(stored[start:stop])
        runs += log.runs.get(file.name, [])
    if flipped is None:
        read_log.verify(file, runs, lambda *_: False)
    else:
        with pytest.raises(CheckpointError, match="fails its CRC"):
            read_log.verify(file, runs, lambda *_: False)
