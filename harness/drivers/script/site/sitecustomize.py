"""Python runs this as it starts, in each process of a script under `roundtrip verify`.

It must run in any interpreter that the command starts, so it uses the standard library alone.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_PACKAGE = _HERE.parents[2]


def _run(spec: importlib.machinery.ModuleSpec) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # type: ignore[union-attr]


def _watch(folder: Path) -> None:
    try:
        # By its path: the folder around it would bring the packages of another environment with it.
        _run(importlib.util.spec_from_file_location("harness", _PACKAGE / "__init__.py"))  # type: ignore[arg-type]
        importlib.import_module("harness.drivers.script.startup").watch(folder)
    except Exception as error:
        (folder / "unwatched.txt").write_text(f"{sys.executable} cannot load the hooks: {error!r}")


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        _run(spec)


try:
    _run_the_users_own()
finally:
    if "ROUNDTRIP_WATCH" in os.environ:
        _watch(Path(os.environ["ROUNDTRIP_WATCH"]))
