"""The conversion between two phases, by our converter or by DeepSpeed's."""

from __future__ import annotations

import shutil
from pathlib import Path

from harness.drivers.phase import run_setup
from harness.engines.deepspeed import stock_converter
from harness.fixes.registry import active_fixes
from harness.formats.conversion import convert
from harness.lookup import search_beside
from harness.scenario.paths import PhasePaths
from harness.stages import under_test


def run_conversion(paths: PhasePaths, folder: Path) -> list[str]:
    """Returns notes for the result."""
    search_beside(folder)
    run_setup(paths, None)
    _copy_accelerates_files(paths)
    if "universal" in active_fixes(paths.scenario):
        with under_test("converting"):
            convert(paths.native, paths.universal, durable=False)
        return []
    with under_test("converting with the stock converter"):
        return stock_converter.convert(paths.native, paths.universal)


def _copy_accelerates_files(paths: PhasePaths) -> None:
    """Accelerate saves a scheduler that the script steps beside the engine's folder, and fails to load without it."""
    if paths.scenario.frontend == "accelerate" and (paths.saves / "scheduler.bin").exists():
        paths.universal.parent.mkdir(exist_ok=True)
        for file in (paths.saves / "scheduler.bin", *paths.saves.glob("random_states_*.pkl")):
            shutil.copy(file, paths.universal.parent)
