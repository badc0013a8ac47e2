"""Hypothesis strategies for scenarios, valid by construction. Each example is a mapping with a scenario file's keys.

    @given(scenarios())
    def test_any_layout(scenario):
        assert harness.run(scenario).passed

Lists of choices start with the simplest, which is what Hypothesis shrinks towards.
"""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from harness.strategies.groups import layouts
from harness.strategies.kinds import scenarios_of

__all__ = ["group_layouts", "scenarios"]


def group_layouts(*, ranks: int = 2, tp: int = 1) -> st.SearchStrategy[dict[str, Any]]:
    """The keys `model` and `optimizer`: shapes, and the number, order, members, types and options of the groups.

    Shapes straddle the partitions of `ranks` ranks, end on their edges, or are too small to reach every rank.
    With `tp` above 1 the model is a transformer that splits that many ways, evenly or not.
    """
    return layouts(ranks, tp)


def scenarios(
    *, precision: str | None = None, max_ranks: int = 4, kind: str = "zero"
) -> st.SearchStrategy[dict[str, Any]]:
    """Whole scenarios: a group layout, with phases, precision, clipping, a schedule and DeepSpeed's own settings.

    `kind` is `zero` for DeepSpeed's stages with DP and TP, `experts`, `pipelines`, or `engines` for runs in which
    FSDP2 or DDP takes part. The last two have no fp16.

    DeepSpeed's compiled kernels are drawn only where there is a C++ compiler, and Accelerate, Transformers and PEFT
    only where they are installed.
    """
    return scenarios_of(kind, precision, max_ranks)
