"""`roundtrip repro` as a user meets it: what it writes, and what it refuses."""

import ast
import contextlib
import json
import shutil

import pytest
from click.testing import CliRunner
from command_runs import MUON_CLIP, TINY, write_scenario
from markdown_it import MarkdownIt

from harness.commands.repro import command, script, trials
from harness.errors import HarnessError, InputError
from harness.scenario.cases import case_of

WORDS = '"""; raise SystemExit(7) # {{ 6 * 7 }} \\N{x} ``` <b>@nobody</b> é\nimport this\\'
STAGE_CHANGE = TINY | {
    "phases": [{"zero": 2, "dp": 1, "steps": 1}, {"zero": 3, "dp": 1, "steps": 1, "resume": "direct"}],
    "expect": {"error": "AssertionError", "inside": "check_ckpt_list", "unless": "direct"},
}
IS_STOCK = "import harness.fixes as f; stock = f.status('direct')[0].state != 'applied'\n"


@pytest.fixture
def repro(request, tmp_path, monkeypatch):
    """The command, on the session that is warm already."""
    monkeypatch.setattr(command, "Session", lambda **_: contextlib.nullcontext(request.getfixturevalue("session")))

    def run(keys, *options, out=tmp_path / "out"):
        arguments = [str(write_scenario(tmp_path, "case", keys)), "--out", str(out), *options]
        return CliRunner().invoke(command.command, arguments, catch_exceptions=False)

    return run


def test_it_writes_a_script_that_shows_this_crash_and_no_other(repro, session, tmp_path):
    said = repro(STAGE_CHANGE | {"name": WORDS, "expect": STAGE_CHANGE["expect"] | {"reason": WORDS}})
    out = tmp_path / "out"
    assert said.exit_code == 0 and f"wrote {out / 'repro.py'}" in said.stdout
    assert {file.name for file in out.iterdir()} == {"repro.py", "ds_config.json", "ds_config_1.json", "report.md"}
    report, one_line = (out / "report.md").read_text(), WORDS.replace("\n", "\\n")
    for words in ("Expected: the load raises no error", "(in check_ckpt_list)", "with 0 under", "`direct`"):
        assert words in report
    assert "with ZeRO-2 on 1 rank. Save, and load that with ZeRO-3 on 1 rank." in report
    assert f"DeepSpeed {session.environment['deepspeed']}, torch {session.environment['torch']}" in report
    block = MarkdownIt().parse(report)[0]
    assert block.type == "fence" and one_line in block.content and "nobody" not in report.replace(block.content, "")
    assert ast.get_docstring(ast.parse((out / "repro.py").read_text())).startswith(one_line)

    other = shutil.copytree(out, tmp_path / "other")
    config = json.loads((other / "ds_config_1.json").read_text()) | {"train_batch_size": 5}  # another AssertionError
    (other / "ds_config_1.json").write_text(json.dumps(config))
    trial = trials.in_a_worker(session.launcher, case_of(TINY)[0].scenario, other, [], 300)
    assert trial.status == 2 and "AssertionError" in trial.output and not trial.verdict

    source = (out / "repro.py").read_text()
    (other / "repro.py").write_text(source.replace("    function()\n", "    sys.exit(0)\n"))
    trial = trials.in_a_worker(session.launcher, case_of(TINY)[0].scenario, other, [], 300)
    assert trial.status == 2 and "a rank has exited" in trial.output

    (other / "deepspeed.py").write_text("raise ImportError('a broken install')")
    trial = trials.in_a_new_interpreter(other, 300)
    assert trial.status == 2 and "a broken install" in trial.output


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("print('Expected: a\\nGot: b'); raise SystemExit(1)", "with direct, it exits with 1"),
        ("raise SystemExit(1)", "on stock code, it exits with 1"),
        ("1 / 0", "on stock code, it exits with 2"),
        (f"{IS_STOCK}print('Expected: a\\nGot: b'); raise SystemExit(int(stock))", "with direct, it exits with 0"),
        (
            f"{IS_STOCK}print('Expected: a\\nGot:', 'b' if stock else 'the same'); raise SystemExit(int(stock))",
            "(?s)in a new interpreter.*must need nothing of optim-roundtrip",
        ),
    ],
)
def test_a_script_that_fails_for_another_reason_is_not_written(repro, tmp_path, monkeypatch, source, why):
    monkeypatch.setattr(script, "write", lambda *_: {"repro.py": source})
    monkeypatch.setattr("harness.commands.repro.search.relevant_fixes", lambda _: [])
    with pytest.raises(HarnessError, match=why):
        repro(STAGE_CHANGE)
    assert not (tmp_path / "out").exists()


def test_a_scenario_that_passes_has_no_script(repro, tmp_path):
    with pytest.raises(HarnessError, match="case passes on stock code, so there is no defect to show"):
        repro(TINY)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"phases": [{"zero": 1, "dp": 1}, {"engine": "fsdp2", "dp": 1}]},
            r"yaml:\d+: phases.1: .* needs our converter",
        ),
        ({"optimizer": [{"params": "matrices", "type": "sgd"}, {"type": "adamw"}]}, "groups of AdamW and SGD"),
        ({"optimizer": {"type": "lamb"}}, "optimizer.type: repro cannot write a script for Lamb"),
        ({"setup": "my-hooks:f"}, "my-hooks:f: repro.py could not import that"),
        ({"setup": "repro:f"}, "repro:f: repro.py could not import that"),
        ({"setup": "ours:f"}, r"without our package: .*helper\.py imports harness\.fixes"),
        ({"setup": "broken:f"}, r"broken\.py: this cannot be read as Python"),
        (
            {"matrix": {"clip": [1, 2], "fixes": ["none", "all"]}},
            r"2 cases here; choose one with --case:\n  case\[clip=1",
        ),
        ({"optimizer": {"type": "adamm"}}, "unknown optimizer"),
    ],
)
def test_a_scenario_that_no_script_can_express_is_refused_before_anything_runs(
    repro, tmp_path, monkeypatch, keys, message
):
    monkeypatch.setattr(command, "Session", lambda **_: contextlib.nullcontext())
    for name, source in {"ours": "import helper", "helper": "import harness.fixes", "broken": "def f(:"}.items():
        (tmp_path / f"{name}.py").write_text(source)
    with pytest.raises(InputError, match=message):
        repro(TINY | keys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("mine", "not empty, and repro overwrites nothing"),
        ("mine/repro.py", r"repro\.py: this is not a folder"),
        ("mine/repro.py/below", r"repro\.py: this is not a folder"),
        ("dangling", "dangling: this is not a folder"),
    ],
)
def test_it_overwrites_nothing(repro, tmp_path, out, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/repro.py").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(InputError, match=message):
        repro(MUON_CLIP, out=tmp_path / out)
    assert (tmp_path / "mine/repro.py").read_text() == "mine"
