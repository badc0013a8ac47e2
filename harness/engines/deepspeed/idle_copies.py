"""Every stage that uses a tied layer has all of it, also the parameters that only another stage computes with.

The stages keep alike only what is in `tied_weight_attr`, so such a copy differs from the one in use, and does no harm.
"""

from __future__ import annotations

from typing import Any

from harness.state.names import OWN_STATES
from harness.state.pieces import Piece


def idle_copies(engine: Any, names: dict[Any, str], pieces: list[Piece]) -> list[str]:
    """The names of this rank's. `pieces` are all that it holds, where its optimizer's state shows any gradient."""
    if not engine.pipeline_parallelism:
        return []
    kept_alike = {weight for weight, _ in engine.module.get_tied_weights_and_groups()}
    on_later_stage = (own for own in names if getattr(own, "ds_pipe_replicated", False) and own.requires_grad)
    copies = [names[own] for own in on_later_stage if own not in kept_alike]
    states = [piece for piece in pieces if piece.shape is not None and piece.key[1] not in OWN_STATES]
    if not states:  # an optimizer without any cannot tell
        return []
    return [name for name in copies if not any(piece.value.any() for piece in states if piece.key[0] == name)]
