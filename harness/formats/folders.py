"""Finds a checkpoint's folder and its files."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import CheckpointError

_WHAT_IS_READ = "Only folders of DeepSpeed, DCP or safetensors files can be read, and not a plain torch.save file"
_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"((?:bf16_|fp16_)?)zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_00)?-model_states\.pt")
_EXPERT = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_00_model_states\.pt")
_EP_OPTIMIZER = re.compile(r"expp_rank_(\d+)_mp_rank_00_optim_states\.pt")
EXPERTS_WITH_MORE = "experts together with TP or a pipeline"
PIPELINE_WITH_TP = "a pipeline together with TP"
_OTHER_LAYOUTS = (
    (re.compile(r"expp_rank_.*\.pt|layer_\d+_expert_.*\.pt"), EXPERTS_WITH_MORE),
    (re.compile(r"expert_\d+_mp_rank_\d+_model_states\.pt"), "experts in the files of DeepSpeed 0.5"),
    (re.compile(r"layer_\d+-.*model_states\.pt"), PIPELINE_WITH_TP),
)


@dataclass
class Listing:
    """A checkpoint's files by (TP rank, DP rank). A model file that all DP ranks share has the DP rank None."""

    folder: Path
    models: dict[tuple[int, int | None], Path]
    optimizers: dict[tuple[int, int], Path]
    prefix: str  # of the optimizer files' names
    layers: dict[int, Path] = field(default_factory=dict)  # of a pipeline
    experts: dict[tuple[int, int], Path] = field(default_factory=dict)  # their weights, by layer and expert
    ep_optimizers: dict[int, Path] = field(default_factory=dict)  # at ZeRO-0, by EP rank

    @property
    def files(self) -> list[Path]:
        kinds = (self.models, self.optimizers, self.layers, self.experts, self.ep_optimizers)
        return [file for kind in kinds for file in kind.values()]

    @property
    def is_universal(self) -> bool:
        return (self.folder / "zero").is_dir() and not self.optimizers and not self.ep_optimizers


def model_file_name(tp_rank: int, dp_rank: int | None) -> str:
    return f"{'' if dp_rank is None else f'zero_pp_rank_{dp_rank}_'}mp_rank_{tp_rank:02d}_model_states.pt"


def ranks_in(name: str) -> tuple[int | None, int] | None:
    """The DP and TP ranks in the name of a model file or a shard."""
    if not (match := _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)):
        return None
    dp_rank, tp_rank = match.groups()[-2:]
    return None if dp_rank is None else int(dp_rank), int(tp_rank)


def expert_file_name(layer: int, expert: int) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"


def ep_optimizer_file_name(ep_rank: int) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_00_optim_states.pt"


def is_of_a_part(name: str) -> bool:
    """Whether that is the name of a file of one layer, expert or EP rank."""
    return any(pattern.fullmatch(name) for pattern in (_LAYER, _EXPERT, _EP_OPTIMIZER))


def unknown_layout(path: Path, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{path}: this is a checkpoint of {kind}, and that layout is not understood. DeepSpeed's own loader takes it "
        "at the layout that saved it"
    )


def locate(path: str | os.PathLike[str]) -> Listing:
    """`path` is a checkpoint's own folder, or the folder that holds `latest` or `latest_universal`."""
    folder = Path(path)
    try:
        if not folder.is_dir():
            cause = f"this is a file, not a folder. {_WHAT_IS_READ}" if folder.exists() else "no such folder"
            raise CheckpointError(f"{folder}: {cause}")
        listing = list_files(folder)
        if listing.models or listing.optimizers or listing.is_universal:
            return listing
        for pointer in (folder / "latest", folder / "latest_universal"):
            if pointer.is_file():
                tag = pointer.read_text(encoding="utf-8-sig", errors="replace").strip()
                if not tag or "\0" in tag or not (folder / tag).is_dir():
                    raise CheckpointError(f"{pointer}: it names {tag[:200]!r}, and there is no such folder beside it")
                return list_files(folder / tag)
        inside = [entry.name for entry in sorted(folder.iterdir()) if _is_checkpoint(entry)]
    except OSError as error:
        raise CheckpointError(f"{error.filename or folder}: {error.strerror}") from None
    advice = f"; name one of the checkpoints in it: {', '.join(inside[-5:])}" if inside else f". {_WHAT_IS_READ}"
    raise CheckpointError(f"{folder}: there is no checkpoint here, and no 'latest' file{advice}")


def _is_checkpoint(path: Path) -> bool:
    """A hidden one is a conversion that has not finished."""
    return not path.name.startswith(".") and holds_checkpoint(path)


def holds_checkpoint(path: Path) -> bool:
    return any(path.glob("*mp_rank_*_model_states.pt"))


def list_files(folder: Path) -> Listing:
    listing = Listing(folder, {}, {}, "")
    for entry in sorted(folder.iterdir()):
        if match := _MODEL.fullmatch(entry.name):
            listing.models[int(match[2]), int(match[1]) if match[1] else None] = entry
        elif match := _OPTIMIZER.fullmatch(entry.name):
            ranks = (int(match[3]), int(match[2]))
            if ranks in listing.optimizers:
                raise CheckpointError(f"{entry}: {listing.optimizers[ranks].name} is the same rank's, from another run")
            listing.optimizers[ranks], listing.prefix = entry, match[1]
        elif match := _LAYER.fullmatch(entry.name):
            if (other := listing.layers.setdefault(int(match[1]), entry)) != entry:
                raise CheckpointError(f"{entry}: {other.name} is the same layer's, from another run")
        elif match := _EXPERT.fullmatch(entry.name):
            listing.experts[int(match[1]), int(match[2])] = entry
        elif match := _EP_OPTIMIZER.fullmatch(entry.name):
            listing.ep_optimizers[int(match[1])] = entry
        elif entry.name == "offloaded_tensors":
            raise CheckpointError(f"{entry}: optimizer state that was offloaded to NVMe is not supported")
        elif kind := next((kind for pattern, kind in _OTHER_LAYOUTS if pattern.fullmatch(entry.name)), None):
            raise unknown_layout(entry, kind)
    return listing
