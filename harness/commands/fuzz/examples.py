"""An endless, repeatable stream of distinct scenarios."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

import hypothesis
from hypothesis.strategies import SearchStrategy

from harness.strategies import scenarios
from harness.strategies.kinds import KINDS

Example = dict[str, Any]

PRECISIONS = ("fp32", "bf16", "fp16", "bf16")  # in turn, so that half of any run is bf16
# Hypothesis begins with the simplest examples and follows each with near copies. A run on real ranks is too dear for
# those, so it takes a random few of many, no two with the same phases.
# Its own shares swing widely from one batch to the next, so the few are taken by kind of kernel.
_DRAWN = 100
_KEPT = {"native": 12, "portable": 8}


def examples(seed: int, max_ranks: int, kinds: Sequence[str] = ()) -> Iterator[Example]:
    """The kinds take turns. By default these are all that fit `max_ranks`, and half of the turns are `zero`'s."""
    if not kinds:
        others = [name for name, kind in KINDS.items() if name != "zero" and kind.fewest_ranks <= max_ranks]
        kinds = [name for other in others for name in ("zero", other)]
    streams = {kind: _of_kind(f"{seed}-{kind}", kind, max_ranks) for kind in kinds}
    return (next(streams[kind]) for kind in itertools.cycle(kinds))


def _of_kind(seed: str, kind: str, max_ranks: int) -> Iterator[Example]:
    precisions = [precision if precision in KINDS[kind].precisions else "fp32" for precision in PRECISIONS]
    streams = [
        _stream(f"{seed}-{index}", scenarios(precision=precision, max_ranks=max_ranks, kind=kind))
        for index, precision in enumerate(precisions)
    ]
    return map(next, itertools.cycle(streams))


def _stream(seed: str, strategy: SearchStrategy[Example]) -> Iterator[Example]:
    seen: set[str] = set()
    for batch in itertools.count():
        drawn = _draw(f"{seed}-{batch}", strategy)
        unlike = list({repr(example["phases"]): example for example in drawn}.values())
        for example in _few_of(unlike, random.Random(f"{seed}-{batch}")):
            if (text := json.dumps(example, sort_keys=True)) not in seen:
                seen.add(text)
                yield json.loads(json.dumps(example))  # with no part shared, so that YAML needs no aliases


def _few_of(drawn: list[Example], chance: random.Random) -> list[Example]:
    kept = []
    for kernels, count in _KEPT.items():
        alike = [example for example in drawn if example["kernels"] == kernels]
        kept += chance.sample(alike, min(count, len(alike)))
    chance.shuffle(kept)
    return kept


def _draw(seed: str, strategy: SearchStrategy[Example]) -> list[Example]:
    drawn: list[Example] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_DRAWN,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example: Example) -> None:
        drawn.append(example)

    collect()
    return drawn
