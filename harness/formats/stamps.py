"""The keys that the fixes and the converter add to DeepSpeed's files."""

from __future__ import annotations

from typing import Any

# The key under which the harness adds what DeepSpeed's own files lack.
STAMP = "optim_roundtrip"
WHOLE_STATE = "optim_roundtrip_whole_state"  # the elastic-checkpoint fix's
UNSCALED_MOMENTUM = "optim_roundtrip_unscaled_momentum"  # the muon-clip fix's
CONVERTED_FROM = "converted_from"  # in the stamp of a model file that the converter made up


def is_our_index(index: dict[str, Any]) -> bool:
    """The stock converter's may have a stamp too: that of a shard, which it has copied along with the rest."""
    return "format" in index.get(STAMP, {})


def converted_from(model_file: dict[str, Any]) -> str | None:
    """The format that a universal checkpoint was made from, if DeepSpeed never saved it."""
    return model_file.get(STAMP, {}).get(CONVERTED_FROM)
