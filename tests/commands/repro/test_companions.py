"""The user's own modules do beside a script what they did beside the scenario."""

import pytest
from command_runs import TINY

from harness.commands.repro.companions import companions
from harness.scenario.cases import case_of

WANTED = "# Why.\ndef wanted():\n    return helper()\n\n\ndef helper():\n    pass\n"
UNUSED = "\n\ndef unused():\n    return unused()\n"


@pytest.fixture
def copied(tmp_path):
    def copy(source):
        (tmp_path / "mine.py").write_text(source)
        return companions(case_of(TINY | {"setup": "mine:wanted"})[0].scenario, tmp_path)

    return copy


@pytest.mark.parametrize(
    "kept",
    [
        "from a import patches\n",
        "COUNT = 1\nCOUNT += 1\n",
        "class Registers(Base):\n    pass\n",
        "@registers\ndef by_itself():\n    pass\n",
        "def deleted():\n    pass\n\n\ndel deleted\n",
        "# A licence.\ndef first():\n    pass\n",
    ],
)
def test_only_a_function_that_nothing_uses_is_left_out(copied, kept):
    assert copied(f"{kept}\n\n{WANTED}{UNUSED}") == {"mine.py": f"{kept}\n\n{WANTED}"}


@pytest.mark.parametrize("first", ["A = 1; print(2)", "globals()['unused']()", "getattr(sys.modules[__name__], name)"])
def test_a_module_that_cannot_be_shortened_safely_is_copied_whole(copied, first):
    source = f"{first}\n\n\n{WANTED}{UNUSED}"
    assert copied(source) == {"mine.py": source}


def test_a_plain_folder_is_copied_only_if_python_would_import_it(copied, tmp_path):
    for name in ("json", "yaml", "my_layers"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.py").touch()
    assert set(copied(f"import json, yaml, my_layers.a\n{WANTED}")) == {"mine.py", "my_layers/a.py"}
