import pytest
from script_runs import ENVIRONMENT


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
