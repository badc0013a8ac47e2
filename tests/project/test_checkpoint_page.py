"""The examples of docs/reference/checkpoints.md, and the benchmark that it points to."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from saved_runs import command, run_folder  # noqa: F401

ROOT = Path(__file__).parents[2]


def test_the_examples_print_what_the_page_shows(tmp_path, monkeypatch, command):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(run_folder("zero2-muon"), tmp_path / "run"))
    examples = re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/reference/checkpoints.md").read_text(encoding="utf-8"), re.DOTALL
    )
    assert {language for language, _ in examples} == {"console", "python"}
    for language, example in examples:
        if language == "python":
            exec(example, {})
            continue
        line, _, shown = example.partition("\n")
        status, printed = command(*shlex.split(line.removeprefix("$ roundtrip ")))
        assert status == 0
        assert re.fullmatch(".+".join(map(re.escape, shown.split("..."))), printed), printed


@pytest.mark.nightly
def test_the_benchmark_of_growth_prints_a_row_for_each_size():
    arguments = ["--ranks", "2,6", "--parameters", "5,50"]
    ended = subprocess.run(
        [sys.executable, ROOT / "benchmarks/convert_growth.py", *arguments], capture_output=True, text=True, timeout=600
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert ended.stdout.count("| growth | 3.0x | 1.0x |") == ended.stdout.count("| growth | 1.0x | 10.0x |") == 2


@pytest.mark.nightly
def test_the_benchmark_prints_a_row_for_each_tool(tmp_path):
    arguments = ["--sizes", "1M", "--stages", "3", "--repeats", "1", "--folder", tmp_path]
    ended = subprocess.run(
        [sys.executable, ROOT / "benchmarks/convert.py", *arguments], capture_output=True, text=True, timeout=1800
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    tools = [line.split("|")[2].strip() for line in ended.stdout.splitlines() if " MB |" in line]
    assert tools == ["`roundtrip convert`", "stock", "`cp -r`"]
    assert not list(tmp_path.iterdir())
