"""The conversion between two phases, by our converter or by DeepSpeed's."""

from __future__ import annotations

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
    if "universal" in active_fixes(paths.scenario):
        with under_test("converting"):
            convert(paths.native, paths.universal, durable=False)
        return []
    with under_test("converting with the stock converter"):
        return stock_converter.convert(paths.native, paths.universal)
