import pytest
from recorded_runs import record
from script_runs import ENVIRONMENT


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def first(tmp_path):
    return record(tmp_path / "first", 1)


@pytest.fixture
def resumed(tmp_path):
    return record(tmp_path / "resumed", 4)
