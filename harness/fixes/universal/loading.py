"""One load by our loader, in the place of the engine's `_load_checkpoint`. Every rank goes through it together."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.errors import CheckpointError
from harness.fixes import partitions
from harness.fixes.patching import Wrapper, overridden
from harness.fixes.universal.agreement import failing_together
from harness.fixes.universal.loader import Loader, Options
from harness.formats.contents import Checkpoint
from harness.formats.files.changes import Watch
from harness.formats.folders import locate
from harness.formats.reading import open_checkpoint, open_listed
from harness.formats.stamps import STAMP
from harness.formats.zero.agreement import IF_DELIBERATE
from harness.formats.zero.last_save import last_save

_IS_LOADING = "_roundtrip_is_loading"


def is_loading(engine: Any) -> bool:
    return _IS_LOADING in vars(engine)


def load(fix: str, upstream: Wrapper, engine: Any, load_dir: str, tag: str, **keywords: Any) -> Any:
    """The engine must say that it loads a universal checkpoint, so that upstream leaves the weights alone."""
    options, watch = Options.of(keywords), Watch()
    with failing_together(), watch.explaining():
        checkpoint = _open(fix, Path(load_dir, str(tag)), watch)
        loader = Loader(fix, engine, checkpoint, options)
        watch.check()
    _check_one_save(checkpoint)
    loader.own_part.check_crcs()
    # Upstream restores the counters, the scheduler and the client's state. It would look for the model files under
    # the names of its own stage, and would load a buffer that two modules share under a name that it does not have.
    stand_ins = {
        "_get_all_ckpt_names": lambda *_: [str(file) for file in checkpoint.model_files],
        "_get_buffer_names": list,
        "checkpoint_engine": loader.model_file,
        _IS_LOADING: True,
    }
    with failing_together():
        with overridden(engine, **stand_ins):
            path, client_state = upstream(engine, load_dir, tag, **keywords | {"load_optimizer_states": False})
        loader.load()
    # Left by an earlier load of DeepSpeed's own, it would have upstream reorder the scheduler's rates after this one.
    vars(engine.optimizer).pop("universal_param_group_order", None)
    if partitions.is_partitioned(engine) and not engine.zero_optimization():  # upstream does it for ZeRO-1 and 2
        engine.optimizer.update_lp_params()
    return path, without(client_state, "optimizer", STAMP)


def without(state: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def _open(fix: str, folder: Path, watch: Watch) -> Checkpoint:
    if fix == "universal":
        checkpoint = open_checkpoint(folder)
        if checkpoint.kind != "universal":
            raise CheckpointError(f"{folder}: load_universal is set, and this checkpoint has not been converted")
        return checkpoint
    try:
        # The strict checks sample every weight, and one rank is enough for that.
        return open_listed(last_save(locate(folder)), dist.get_rank() == 0, watch)
    except CheckpointError as error:
        if str(error).endswith(IF_DELIBERATE):
            raise CheckpointError(f"{error} to `roundtrip convert`, and load its output") from None
        raise


def _check_one_save(checkpoint: Checkpoint) -> None:
    """Each node may have a folder of its own."""
    saves: list[Any] = [None] * dist.get_world_size()
    own = f"step {checkpoint.header['global_steps']} at ZeRO-{checkpoint.zero} DP{checkpoint.dp} TP{checkpoint.tp}"
    dist.all_gather_object(saves, f"a {checkpoint.kind} checkpoint of {own}")
    if rank := next((rank for rank, save in enumerate(saves) if save != saves[0]), None):
        raise CheckpointError(f"{checkpoint.folder}: rank 0 finds {saves[0]}, and rank {rank} {saves[rank]}")
