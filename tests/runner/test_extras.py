"""A front end whose packages do not suffice is refused before a rank can be blamed for it."""

import sys

import pytest

from harness.errors import HarnessError
from harness.runner.extras import require_extras
from harness.scenario.cases import case_of

ACCELERATE = {"frontend": "accelerate", "optimizer": {"type": "adamw"}, "phases": [{"zero": 2, "dp": 1}]}


def test_accelerate_alone_is_not_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(HarnessError, match=r"needs transformers, which is not installed.*\[accelerate\] extra"):
        require_extras(*case_of(ACCELERATE))


def test_trainer_and_transformers_5_need_a_newer_accelerate(monkeypatch):
    versions = {"accelerate": "1.0.1", "transformers": "4.57.1"}
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    require_extras(*case_of(ACCELERATE))
    with pytest.raises(HarnessError, match=r"needs accelerate 1\.3 or later"):
        require_extras(*case_of(ACCELERATE | {"frontend": "trainer"}))
    versions["transformers"] = "5.0.0"
    with pytest.raises(HarnessError, match=r"needs accelerate 1\.1 or later"):
        require_extras(*case_of(ACCELERATE))


def test_autoep_is_skipped_beside_transformers_4(session, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"transformers": "4.57.1"}.get)
    model = {"type": "hf", "config": {"model_type": "mixtral"}}
    (case,) = case_of({"model": model, "optimizer": {"type": "adamw"}, "phases": [{"zero": 2, "dp": 2, "ep": 2}]})
    result = session.run(case)
    assert result.verdict == "skipped"
    assert "Transformers 5" in result.reason
