"""accelerate-data-order, in scripts that resume in each of the usual ways. None of them uses DeepSpeed."""

import itertools

import numpy
import pytest
import torch
from plain_training import on_ranks, warnings_of_fixes

import harness.fixes

FIX = "accelerate-data-order"
EPOCHS, STEPS_IN_EPOCH, ROWS = 4, 3, 4
SHUFFLES = ("default", "seedable", "own generator", "dispatched")
# Within the first epoch, within the second, and at its last batch.
SAVES = {"in the loop": (2, 4, 6), "after the epoch": (6,), "after an early end": (5,)}
WAYS = {
    "in the loop": ("skips", "skips and sets the epoch", "skips the rest", "peeks", "passes over", "replays"),
    "after the epoch": ("goes on", "sets the epoch", "peeks", "replays", "replays the sampler", "seeds each epoch"),
    "after an early end": ("replays", "skips"),
}
CASES = [
    (shuffle, place, save, way)
    for shuffle in SHUFFLES
    for place in SAVES
    for save, way in itertools.product(SAVES[place], WAYS[place])
    if (shuffle, way) != ("dispatched", "skips the rest")  # which stock code crashes on
]
QUICK = [
    ("default", "in the loop", 2, "skips"),
    ("default", "in the loop", 4, "skips and sets the epoch"),
    ("default", "after the epoch", 6, "replays"),
    ("seedable", "in the loop", 6, "skips"),
    ("seedable", "after the epoch", 6, "goes on"),
    ("seedable", "after the epoch", 6, "sets the epoch"),
    ("default", "after the epoch", 6, "replays the sampler"),
    ("default", "after an early end", 5, "replays"),
    ("own generator", "after the epoch", 6, "seeds each epoch"),
]


def prepared(shuffle, seed=0, sampler=None):
    from accelerate import Accelerator, DataLoaderConfiguration

    shuffling = DataLoaderConfiguration(
        use_seedable_sampler=shuffle == "seedable", dispatch_batches=shuffle == "dispatched"
    )
    accelerator = Accelerator(cpu=True, dataloader_config=shuffling)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed) if shuffle == "own generator" else None
    samples, rows = range(ROWS * STEPS_IN_EPOCH), ROWS // accelerator.num_processes
    loader = torch.utils.data.DataLoader(samples, rows, shuffle=sampler is None, sampler=sampler, generator=generator)
    return accelerator, accelerator.prepare(loader)


def script(folder, shuffle, place, save, way, resumes, seed=0, stop=None):
    """Returns each step's samples and a random number, by step."""
    accelerator, loader = prepared(shuffle, seed)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    torch.manual_seed(seed + accelerator.process_index)
    done, seen = 0, {}
    if resumes:
        accelerator.load_state(folder)
        done = save
    if way == "peeks":
        with torch.random.fork_rng():
            next(iter(loader))
    if way == "replays the sampler":
        for _ in range(done // STEPS_IN_EPOCH):
            list(loader.batch_sampler)
    first_epoch = done // STEPS_IN_EPOCH
    if way == "replays":
        first_epoch = 0
    elif way == "skips the rest" and resumes:
        first_epoch = (done - 1) // STEPS_IN_EPOCH
    for epoch in range(first_epoch, EPOCHS):
        step, batches = epoch * STEPS_IN_EPOCH, loader
        if "sets the epoch" in way:
            # Accelerate loads no file that holds one of NumPy's numbers, and its seedable sampler takes none.
            loader.set_epoch(epoch if shuffle == "seedable" else numpy.int64(epoch))
        if way == "seeds each epoch" and loader.generator is not None:
            loader.generator.manual_seed(100 + epoch)
        if resumes and epoch == first_epoch and place != "after the epoch" and way not in ("passes over", "replays"):
            # A loader that dispatches counts each process's batch.
            in_a_step = accelerator.num_processes if shuffle == "dispatched" else 1
            step, batches = done, accelerator.skip_first_batches(loader, (done - step) * in_a_step)
        for batch in batches:
            step += 1
            if step > done:
                optimizer.step()
                seen[step] = (batch.tolist(), torch.rand(()).item())
                if (step, place, resumes) == (save, "in the loop", False):
                    accelerator.save_state(folder)
            if place == "after an early end" and (step % STEPS_IN_EPOCH == 2 if way == "replays" else step == stop):
                break
        if step == save and place != "in the loop" and not resumes:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return seen


def whole_and_resumed(folder, cases):
    runs = {}
    for fixes in ("none", FIX):
        harness.fixes.apply(fixes)
        for case in cases:
            whole = script(folder, *case, False)
            if case[1:] == ("after an early end", 5, "skips"):  # a job that stops at a limit, which is then raised
                script(folder, *case, False, stop=case[2])
            runs[fixes, case] = [whole, script(folder, *case, True)]
    return runs


def samples_go_on(whole, resumed):
    return bool(resumed) and all(whole[step][0] == resumed[step][0] for step in resumed)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((2, QUICK), id="quick"),
        *(pytest.param((ranks, CASES), id=f"all-on-{ranks}", marks=pytest.mark.nightly) for ranks in (1, 2)),
    ],
)
def runs(request, session, tmp_path_factory):
    (ranks, cases), folder = request.param, str(tmp_path_factory.mktemp("saved"))
    return ranks, cases, on_ranks(session, whole_and_resumed, folder, cases, ranks=ranks, preload=("accelerate",))


def test_an_uninterrupted_run_is_as_it_was(runs):
    _, cases, found = runs
    assert [case for case in cases if found[FIX, case][0] != found["none", case][0]] == []


def test_a_script_that_is_right_on_stock_stays_right(runs):
    ranks, cases, found = runs
    right = [case for case in cases if samples_go_on(*found["none", case])]
    ways = {case[3] for case in right}
    assert {"replays", "sets the epoch", "seeds each epoch", "skips"} <= ways
    assert "replays the sampler" in ways or ranks == 1
    assert [case for case in right if not samples_go_on(*found[FIX, case])] == []


def test_the_order_goes_on_where_stock_starts_it_again(runs):
    _, cases, found = runs
    whole, resumed = found["none", ("seedable", "after the epoch", 6, "goes on")]
    assert resumed[7][0] == whole[1][0] != whole[7][0]
    for case in cases:
        whole, resumed = found[FIX, case]
        if case[3].startswith(("skips", "goes on", "sets", "peeks")):
            assert resumed == {step: whole[step] for step in whole if step > case[2]}, case


def left_alone(folder):
    def epochs(loader, count):
        return [[batch.tolist() for batch in loader] for _ in range(count)]

    runs = []
    for fixes in ("none", FIX):
        harness.fixes.apply(fixes)
        script(folder, "own generator", "after the epoch", 6, "goes on", False)
        other_seed = script(folder, "own generator", "after the epoch", 6, "goes on", True, seed=1)
        accelerator, loader = prepared("own generator")
        list(itertools.islice(loader, 2))
        accelerator.load_state(folder)
        rolled_back = [batch.tolist() for batch in loader]
        sampler = torch.utils.data.DistributedSampler(range(ROWS * STEPS_IN_EPOCH))
        accelerator, loader = prepared("default", sampler=sampler)
        with warnings_of_fixes() as warned:
            accelerator.load_state(folder)
        runs.append((other_seed, rolled_back, epochs(loader, 2)))
    return runs, warned


def test_another_seed_a_rollback_and_an_unknown_sampler_are_left_alone(session, tmp_path):
    (stock, fixed), warned = on_ranks(session, left_alone, str(tmp_path), ranks=1, preload=("accelerate",))
    assert fixed == stock
    assert ["does not cover the class torch.utils.data.distributed" in text for text in warned] == [True]


def on_all_ranks(folder, shuffle, resumes):
    harness.fixes.apply(FIX)
    by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, script(folder, shuffle, "in the loop", 4, "skips", resumes))
    return {step: sorted(sample for own in by_rank for sample in own[step][0]) for step in by_rank[0]}


@pytest.mark.nightly
@pytest.mark.parametrize("shuffle", ["default", "seedable"])
def test_the_global_batches_go_on_with_more_processes(session, tmp_path, shuffle):
    whole, resumed = (
        on_ranks(session, on_all_ranks, str(tmp_path), shuffle, resumes, ranks=ranks, preload=("accelerate",))
        for resumes, ranks in ((False, 2), (True, 4))
    )
    assert resumed == {step: whole[step] for step in whole if step > 4}
