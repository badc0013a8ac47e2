"""Which files a universal checkpoint has, and what they are called."""

from __future__ import annotations

import math
import os
from pathlib import Path

from harness.errors import CheckpointError
from harness.formats import expert_names
from harness.formats.files.stored import CHUNK
from harness.state.names import FROZEN, MASTER, Key

FORMAT = 1
GLOBAL_FILE = Path("zero", "optimizer_state.pt")
STOCK_STATES = ("fp32", "exp_avg", "exp_avg_sq", "step")  # all that DeepSpeed's converter writes
GROUP_MEMBERS = "param_group_param_names"  # in the index, from DeepSpeed 0.20.4 on. Its loader matches groups by them
SUB_GROUP_MEMBERS = "zero3_sub_group_params"  # the same, where its converter read ZeRO-3
MODEL_CRCS = "model_crcs"  # in the stamp: of each TP rank's model file. Earlier releases left it out
IN_MODEL_FILE = "in_model_file"  # in the stamp: those of the listed states that have no file of their own
MODULE_FILES = "module_files"  # in the stamp: the names of the layers' or the experts' files, which are copied too
ONE_DIALECT = "one_dialect"  # in the stamp: it lacks the copies that ZeRO-3 needs before DeepSpeed 0.20.4
_LONGEST_NAME = 255  # bytes, on the usual file systems


def folder_name(name: str) -> str:
    """DeepSpeed's loader looks for an expert of `MoE` by its number on the rank, so it must find nothing there."""
    expert = expert_names.parse(name)
    return expert.numbered(f"global_{expert.number}") if expert else name


def state_file(key: Key, is_stock: bool = False) -> str:
    name, state = key[0] if is_stock else folder_name(key[0]), key[1]
    if not name or "/" in name or name in (".", "..", GLOBAL_FILE.name) or "\0" in name + state:
        raise CheckpointError(f"a parameter is named {name!r}, which cannot name a folder")
    if len(os.fsencode(name)) > _LONGEST_NAME or len(os.fsencode(f"{state}.pt")) > _LONGEST_NAME:
        raise CheckpointError(
            f"state {state!r} of {name}: the universal format names a folder after each parameter and a file after "
            f"each state, and such a name can have at most {_LONGEST_NAME} bytes"
        )
    return f"zero/{name}/{MASTER if state == FROZEN else state}.pt"


def is_small(shape: tuple[int, ...]) -> bool:
    """The CRCs of a small parameter's file are checked whenever it is read."""
    return 4 * math.prod(shape) <= CHUNK
