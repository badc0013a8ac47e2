"""The conversion between two phases, by our converter or by DeepSpeed's."""

from __future__ import annotations

import shutil
import warnings
from pathlib import Path
from typing import Any

from harness.drivers.phase import run_setup
from harness.engines.deepspeed import stock_converter
from harness.fixes.registry import active_fixes
from harness.formats.conversion import convert
from harness.formats.universal.stock_loader import NEEDS_THE_FIXES
from harness.lookup import search_beside
from harness.scenario.paths import PhasePaths
from harness.stages import under_test

_SCHEDULERS = ("scheduler.bin", "scheduler.pt")  # Accelerate's and Trainer's


def run_conversion(paths: PhasePaths, folder: Path) -> list[str]:
    """Returns notes for the result."""
    search_beside(folder)
    run_setup(paths, None)
    scenario, notes = paths.scenario, []
    is_deepspeeds = scenario.phases[paths.phase].is_deepspeeds
    if paths.dcp in paths.converted and is_deepspeeds:
        # Under Trainer too, the optimizer's groups are the scenario's.
        keys = "plain" if scenario.frontend == "deepspeed" else "accelerate,same-groups"
        notes += _convert(paths.native, paths.dcp, to="dcp", keys=keys)
    if paths.universal in paths.converted:
        _copy_front_ends_files(paths)
        if not is_deepspeeds:
            notes += _convert(paths.native, paths.universal)
        elif "universal" in active_fixes(scenario):
            with under_test("converting"):
                convert(paths.native, paths.universal, durable=False)
        else:
            with under_test("converting with the stock converter"):
                notes += stock_converter.convert(paths.native, paths.universal)
    # The converter cannot know that the run has no scheduler to miss, or that `restore` will tell what the load lost.
    needless = [NEEDS_THE_FIXES] if scenario.scheduler else [NEEDS_THE_FIXES, "no scheduler"]
    return [note for note in notes if not any(words in note for words in needless)]


def _convert(source: Path, destination: Path, **options: Any) -> list[str]:
    """From one engine's format to the other's. Returns what the converter says that it left behind."""
    with under_test("converting"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(source, destination, durable=False, **options)
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return [f"the converter: {text.removeprefix(f'{destination}: ')}" for text in said]


def _copy_front_ends_files(paths: PhasePaths) -> None:
    """A front end saves its scheduler and its own state beside the engine's folder, and fails to load without them."""
    is_deepspeeds = paths.scenario.phases[paths.phase].is_deepspeeds
    source = paths.native.parent if is_deepspeeds else paths.native
    if source == paths.universal.parent or not any((source / name).exists() for name in _SCHEDULERS):
        return
    paths.universal.parent.mkdir(exist_ok=True)
    for pattern in (*_SCHEDULERS, "random_states_*.pkl", "trainer_state.json", "rng_state*.pth"):
        for file in source.glob(pattern):
            shutil.copy(file, paths.universal.parent)
