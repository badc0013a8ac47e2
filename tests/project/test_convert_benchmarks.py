"""The benchmarks of the converter run."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.nightly

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def output_of(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return ended.stdout


def column(output, number):
    return [line.split("|")[number].strip(" `") for line in output.splitlines() if " MB |" in line]


def test_the_benchmark_of_growth_prints_a_row_for_each_size():
    output = output_of("convert_growth.py", "--ranks", "2,6", "--parameters", "5,50")
    assert output.count("| growth | 3.0x | 1.0x |") == output.count("| growth | 1.0x | 10.0x |") == 2


def test_the_benchmark_prints_a_row_for_each_tool(tmp_path):
    output = output_of("convert.py", "--sizes", "1M", "--stages", "3", "--repeats", "1", "--folder", tmp_path)
    assert column(output, 2) == ["roundtrip convert", "stock", "cp -r"]
    assert not list(tmp_path.iterdir())


def test_the_benchmark_of_exports_prints_a_row_for_each_tool(tmp_path):
    output = output_of("export.py", "--size", "1M", "--stages", "3", "--folder", tmp_path)
    assert column(output, 2) == ["--to safetensors", "zero_to_fp32.py", "--to universal", "dcp_to_torch_save"]


def test_the_benchmark_of_the_writer_prints_a_row_for_each_way(tmp_path):
    output = output_of("convert_writer.py", "--repeats", "1", "--folder", tmp_path)
    assert column(output, 3) == ["ours", "torch.save", "ours", "torch.save", "ours", "torch.load"]
