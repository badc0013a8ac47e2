"""The benchmarks of the converter run."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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


@pytest.mark.nightly
def test_the_benchmark_of_exports_prints_a_row_for_each_tool(tmp_path):
    arguments = ["--size", "1M", "--stages", "3", "--folder", tmp_path]
    ended = subprocess.run(
        [sys.executable, ROOT / "benchmarks/export.py", *arguments], capture_output=True, text=True, timeout=1800
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    tools = [line.split("|")[2].strip(" `") for line in ended.stdout.splitlines() if " MB |" in line]
    assert tools == ["--to safetensors", "zero_to_fp32.py", "--to universal", "dcp_to_torch_save"]


@pytest.mark.nightly
def test_the_benchmark_of_the_writer_prints_a_row_for_each_way(tmp_path):
    arguments = ["--repeats", "1", "--folder", tmp_path]
    ended = subprocess.run(
        [sys.executable, ROOT / "benchmarks/convert_writer.py", *arguments],
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    ways = [line.split("|")[3].strip(" `") for line in ended.stdout.splitlines() if " MB |" in line]
    assert ways == ["ours", "torch.save", "ours", "torch.save", "ours", "torch.load"]
