"""What the universal fix puts around the engine's loaders and savers."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import Wrapper, warn
from harness.fixes.universal import loading, stamping
from harness.fixes.universal.agreement import first_ranks_answer
from harness.fixes.universal.origin import unknown_origin
from harness.fixes.universal.placement import unknown_to_loader
from harness.fixes.universal.pointers import saved_step, tag_in
from harness.formats.stamps import STAMP

_IS_LOADED = "_roundtrip_has_loaded_partitions"


def _is_ours_to_load(engine: Any, folder: Path) -> bool:
    if not engine.load_universal_checkpoint():
        return False
    unknown = "an engine without an optimizer" if engine.basic_optimizer is None else unknown_to_loader(engine)
    unknown = unknown or first_ranks_answer(lambda: unknown_origin(folder))
    return coverage.covers("universal", unknown, "DeepSpeed's own loader is used")


def _is_ours_to_stamp(engine: Any) -> bool:
    if engine.basic_optimizer is None:
        return False
    return coverage.covers("universal", unknown_to_loader(engine), "DeepSpeed's own saver and loader are used")


def load_model_file(upstream: Wrapper, engine: Any, load_dir: str, tag: str, **keywords: Any) -> Any:
    if loading.is_loading(engine):  # for the direct fix
        return upstream(engine, load_dir, tag, **keywords)
    if engine.load_universal_checkpoint():
        _warn_of_later_save(Path(load_dir), str(tag))
    is_ours = vars(engine)[_IS_LOADED] = _is_ours_to_load(engine, Path(load_dir, str(tag)))
    if is_ours:
        return loading.load("universal", upstream, engine, load_dir, tag, **keywords)
    path, client_state = upstream(engine, load_dir, tag, **keywords)
    return path, client_state and loading.without(client_state, STAMP)


def _warn_of_later_save(folder: Path, tag: str) -> None:
    """A job that is restarted with `load_universal` still set follows `latest_universal`, which no save moves."""
    latest = tag_in(folder / "latest")
    if latest is None or tag_in(folder / "latest_universal") != tag:
        return
    step, latest_step = saved_step(folder / tag), saved_step(folder / latest)
    if step is not None and latest_step is not None and latest_step > step:
        advice = "to resume from that one, convert it or turn load_universal off"
        warn("universal", f"{folder / tag} is of step {step}, and {latest} was saved since; {advice}")


def load_partitions(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    return True if vars(engine).pop(_IS_LOADED, False) else upstream(engine, *arguments, **keywords)


def find_model_files(upstream: Wrapper, engine: Any, folder: str, tag: str) -> list[str]:
    """Upstream globs the path as it stands, and so finds nothing under a name such as `run[1]`."""
    return upstream(engine, glob.escape(os.fspath(folder)), glob.escape(str(tag)))


def save_model_file(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if (engine.zero_optimization() and not engine.pipeline_parallelism) or not _is_ours_to_stamp(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_model_file(upstream, engine, *arguments, **keywords)


def save_with_experts(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if engine.zero_optimization() or not _is_ours_to_stamp(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_with_experts(upstream, engine, *arguments, **keywords)


def save_shard(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if not _is_ours_to_stamp(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_shard(upstream, engine, *arguments, **keywords)
