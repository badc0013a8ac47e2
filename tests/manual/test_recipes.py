"""Every code block of the manual is run as it is printed."""

import json
import re
from pathlib import Path

import pytest
import report_samples

from harness.report.files import write_json
from harness.scenario import source
from harness.scenario.cases import load_document

from .pages import PAGES, ROOT, Block, blocks_of, text_of
from .reader import Reader, is_shown
from .test_move_to_fsdp2 import PAGE as MOVE_TO_FSDP2

nightly = pytest.mark.nightly
QUICK = ("README.md", "docs/reference/reports.md")
CLUSTERS = "docs/guides/gpus.md"
WITH_OWN_TESTS = (CLUSTERS, MOVE_TO_FSDP2)
WITH_COMMANDS = [
    page for page in PAGES if any(block.language != "text" and not block.is_scenario for block in blocks_of(page))
]
SCENARIOS = [block.text for page in PAGES for block in blocks_of(page) if block.is_scenario]


def is_the_clones_own(block):
    """A test cannot run the test command. test_ci_runs_the_readmes_commands holds these."""
    return block.text.startswith("make smoke")


@pytest.fixture
def reader(tmp_path):
    """In a folder that has the clone's examples, and the report of an earlier run."""
    for name in ("docs", "fixtures"):
        (tmp_path / name).symlink_to(ROOT / name)
    write_json(tmp_path / "report.json", report_samples.real().to_json())
    return Reader(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in QUICK else nightly)
        for page in WITH_COMMANDS
        if page not in WITH_OWN_TESTS
    ],
)
def test_a_reader_can_follow(page, reader):
    reader.follow([block for block in blocks_of(page) if not is_the_clones_own(block)])


def test_ci_runs_the_readmes_commands():
    (block,) = [block for page in PAGES for block in blocks_of(page) if is_the_clones_own(block)]
    commands = {line.partition("#")[0].strip() for line in block.text.splitlines()}
    assert commands <= set(text_of(".ci/run").splitlines())


@nightly
def test_the_cluster_recipes_run_on_one_node(tmp_path):
    stand_ins = {"scontrol": "echo 127.0.0.1:0", "srun": 'shift 2; exec "$@"'}
    of_slurm = {"JOB_NODELIST": "here", "JOB_ID": "1", "CPUS_PER_TASK": "2", "NNODES": "1", "GPUS_ON_NODE": "2"}
    variables = {"NODES": "1", "NODE": "0", "GPUS": "2", "FIRST_NODE": "127.0.0.1", "SHARED": str(tmp_path / "shared")}
    reader = Reader(tmp_path, **variables, **{f"SLURM_{name}": value for name, value in of_slurm.items()})
    for name, script in stand_ins.items():
        reader.save(f"bin/{name}", f"#!/bin/bash\n{script}\n")
        reader.last_file.chmod(0o755)
    reader.save("scenarios/small.yaml", "{optimizer: {type: adamw}, phases: [{zero: 2, dp: 2, steps: 1}]}")
    for blocks in (blocks_of(CLUSTERS), [Block("sh", 'rm report.json; PATH="$PWD/bin:$PATH" bash job.sh')]):
        reader.follow(blocks)
        assert [result["verdict"] for result in json.loads((tmp_path / "report.json").read_text())["results"]] == [
            "passed"
        ]


def cases_of(scenario):
    return load_document(source.parse_yaml(Path("move.yaml"), scenario))


def test_the_scenarios_load():
    names = [case.name for scenario in SCENARIOS for case in cases_of(scenario)]
    assert re.search(r"named like `(.*?)`", text_of("docs/reference/scenarios.md"))[1] in names


@nightly
@pytest.mark.parametrize("scenario", SCENARIOS, ids=range(len(SCENARIOS)))
def test_the_scenarios_hold(session, scenario):
    session.prepare(cases := cases_of(scenario))
    assert {session.run(case).verdict for case in cases} <= {"passed", "xfailed"}


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_these_tests(page):
    blocks = blocks_of(page)
    assert 2 * len(blocks) == text_of(page).count("```")
    assert {block.language for block in blocks} <= {"sh", "console", "python", "diff", "yaml", "text"}
    commands = "".join(block.text for block in blocks if block.language in ("sh", "console") and not block.file)
    assert page == CLUSTERS or [block.file for block in blocks if block.file and block.file not in commands] == []
    looks_runnable = re.compile(r"^(\$ |(import|python|pytest|torchrun|make) |roundtrip \w)", re.MULTILINE)
    assert [block.text for block in blocks if block.language == "text" and looks_runnable.search(block.text)] == []


def test_the_tutorials_script_is_the_readmes():
    assert blocks_of("docs/tutorial.md")[0].text == "# train.py\n" + text_of("docs/examples/train.py")


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("failed  a.py  12.5s\nmore\n  rate 0.008\n", True),
        ("running a.py  30s: the resumed run, starting\nfailed  a.py  42.5s\n  rate 0.008\n", True),
        ("failed  a.py  12.5s\n  rate 0.009\n", False),
        ("passed  a.py  12.5s\n  rate 0.008\n", False),
        ("  rate 0.008\nfailed  a.py  12.5s\n", False),
        ("failed  a.py  12.5s\n  rate 0.008\nmore\n", False),
    ],
)
def test_output_may_differ_only_in_times_and_where_it_is_left_out(printed, matches):
    assert is_shown("failed  ...  1.0s\n...\n  rate 0.008\n", printed) == matches
