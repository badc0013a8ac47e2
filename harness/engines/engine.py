"""What a driver may ask of one rank of any engine. `reference.semantics` has what the checks may ask."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch

from harness.state.pieces import Piece
from harness.state.records import Call


class Engine(Protocol):
    elements: int  # of the whole model

    def pieces_of_new_model(self) -> list[Piece]:
        """Before `prepare`, and so before the engine has touched the model."""

    def prepare(self) -> None:
        """Puts the model on its device, and makes the optimizer or the config that describes it."""

    def build(self) -> None:
        """For the plain loop. A library's driver has the library do this."""

    def step(self, batches: Iterable[Any], loss_of: Callable[[Any, Any], torch.Tensor]) -> None:
        """One optimizer step over the rank's micro-batches. `loss_of` takes the model to call, and a batch."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path, tag: str | None) -> None:
        """As much as its phase asks for, of the folder's newest save or of the one that `tag` names."""

    def pieces(self) -> list[Piece]:
        """All the state that this rank holds, as views. Read-only, and with no communication."""

    def answers(self) -> list[Piece]:
        """What its public getters of whole tensors give, or the text of their failure. All ranks call it together."""

    def gradient_norm(self) -> float | None:
        """Of the last step, as the engine reports it."""

    def watch(self, on_gradients: Callable[[Iterable[Piece]], None], on_call: Callable[[Call], None]) -> None:
        """From now on, reports what its optimizer is handed, and the calls that an optimizer's family checks."""
