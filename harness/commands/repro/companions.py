"""The user's own modules that a scenario names. They are copied beside the script."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

from harness.commands.repro.pruning import without_unused_functions
from harness.errors import InputError
from harness.scenario.models import Custom
from harness.scenario.schema import Scenario


def import_paths(scenario: Scenario) -> list[str]:
    named = [group.type for group in scenario.optimizer]
    named += [scenario.scheduler.type if scenario.scheduler else "", scenario.setup or ""]
    if isinstance(scenario.model, Custom):
        named += [scenario.model.build, scenario.model.batch]
    return [path for path in named if ":" in path]


def module_of(import_path: str) -> str:
    return import_path.partition(":")[0].removesuffix(".py")


def companions(scenario: Scenario, folder: Path) -> dict[str, str]:
    """Those in `folder`, with what they import from it, by their paths in it. The rest are installed packages."""
    files: dict[str, str] = {}
    waiting = [(module_of(path), "the scenario") for path in import_paths(scenario)]
    imported = set()
    while waiting:
        module, importer = waiting.pop()
        top = module.partition(".")[0]
        if top == "harness":
            raise InputError(f"repro cannot write a script without our package: {importer} imports {module}")
        for file in _files_of(top, folder):
            name = file.relative_to(folder).as_posix()
            if name not in files:
                files[name], modules = _read(file)
                waiting += [(own, str(file)) for own in modules]
                imported.update(modules)
    for module in set(map(module_of, import_paths(scenario))) - imported:
        if f"{module}.py" in files:
            named = [path.partition(":")[2] for path in import_paths(scenario) if module_of(path) == module]
            wanted = [name.partition(".")[0] for name in named]
            files[f"{module}.py"] = without_unused_functions(files[f"{module}.py"], wanted)
    return files


def _files_of(top: str, folder: Path) -> list[Path]:
    if (folder / f"{top}.py").is_file():
        return [folder / f"{top}.py"]
    # Python takes a folder without __init__.py only if it finds no other module of that name.
    is_imported = (folder / top / "__init__.py").is_file() or not _is_installed(top)
    return sorted((folder / top).rglob("*.py")) if is_imported else []


def _is_installed(top: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(top)
    return top in sys.stdlib_module_names or bool(spec and spec.origin)


def _read(file: Path) -> tuple[str, list[str]]:
    """Its source, and the modules that it imports."""
    try:
        source = importlib.util.decode_source(file.read_bytes())
        tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{file}: this cannot be read as Python: {error}") from None
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return source, modules
