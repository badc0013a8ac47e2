"""The project as a user installs it: away from the checkout, and run in an empty folder."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from harness.scenario.cases import load_cases

ROOT = Path(__file__).parents[2]
SMOKE = {case.name for case in load_cases([ROOT / "scenarios" / "smoke"])}
# The build backend and the dependencies are those of this environment, so nothing is downloaded.
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Installation:
    """A new venv that borrows this one's packages, but not the .pth file that leads to the checkout."""

    def __init__(self, folder, requirement, without=()):
        self.home, self.empty, borrowed = folder / "venv", folder / "empty", folder / "borrowed"
        self.empty.mkdir()
        borrowed.mkdir()
        venv.create(self.home, symlinks=True)
        entries = {entry.name: entry for own in site.getsitepackages() for entry in Path(own).glob("*")}
        for name, entry in entries.items():
            if not name.startswith(("harness", "optim_roundtrip", *without)):
                (borrowed / name).symlink_to(entry)
        (self.packages,) = self.home.glob("lib/python*/site-packages")
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")
        self.run("python", "-c", "import harness", status=1)
        self.run("python", "-m", "pip", "install", *OFFLINE, requirement)

    def run(self, program, *arguments, status=0):
        return run(self.home / "bin" / program, *arguments, cwd=self.empty, status=status)

    def assert_smoke_set_passes(self):
        self.run("roundtrip", "run", "--device", "cpu", "--json", "../smoke.json", "--html", "../smoke.html")
        results = json.loads((self.home.parent / "smoke.json").read_text())["results"]
        assert {result["name"]: result["verdict"] for result in results} == dict.fromkeys(SMOKE, "passed")
        assert all(Path(result["file"]).is_relative_to(self.packages / "harness") for result in results)
        assert all(name in (self.home.parent / "smoke.html").read_text() for name in SMOKE)
        assert not list(self.empty.iterdir())


def files_of(package):
    return {
        str(path.relative_to(package)): path.read_bytes()
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files as they are now."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("harness", "scenarios"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Add everything")):
        run("git", *settings, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    """With no extra installed."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=folder)
    return Installation(folder, *folder.glob("*.whl"), without=("accelerate", "transformers"))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("git"), f"git+{source.as_uri()}")


def test_the_wheel_holds_the_whole_package(from_wheel, source):
    smoke = {f"smoke/{name}": content for name, content in files_of(source / "scenarios" / "smoke").items()}
    assert files_of(from_wheel.packages / "harness") == files_of(source / "harness") | smoke


def test_the_wheel_runs_the_smoke_set_with_no_extra(from_wheel):
    from_wheel.assert_smoke_set_passes()


@pytest.mark.nightly
def test_a_git_url_runs_the_smoke_set(from_git):
    from_git.assert_smoke_set_passes()


@pytest.mark.parametrize(("frontend", "extra"), [("accelerate", "[accelerate]"), ("trainer", "[transformers]")])
def test_a_missing_extra_says_what_to_install(from_wheel, tmp_path, frontend, extra):
    file = tmp_path / "needs.yaml"
    file.write_text(f"frontend: {frontend}\noptimizer: {{type: adamw}}\nphases: {{zero: 2, dp: 1}}\n")
    message = from_wheel.run("roundtrip", "run", file, status=3).stderr
    assert extra in message
    assert "pip install " in message
    assert "Traceback" not in message
