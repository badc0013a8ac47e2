"""Where a conversion may read and write, and the command that says so."""

import shutil

import pytest
from saved_runs import assert_holds, command, contents, copy_of, run_folder, saved  # noqa: F401

import harness
from harness.errors import CheckpointError
from harness.formats import conversion

# ruff: noqa: F811  (`command` is a fixture)


@pytest.mark.parametrize(
    "name", ["run[1]", "c++ (copy)", "a b", "*?", "données-模型", "-x", "[bold]", "n" * 250, "a\\b"]
)
def test_any_name_works(name, tmp_path, command):
    source = copy_of("zero2", tmp_path / name).rename(tmp_path / name / f"{name}1")
    status, printed = command("convert", f"{source}/", f"{tmp_path / name / name}/")
    assert status == 0, printed
    assert (tmp_path / name / "latest_universal").read_text(encoding="utf-8") == name
    assert_holds(tmp_path / name / name, "zero2")


@pytest.mark.parametrize("pointer", [b"global_step2", b"global_step2\r\n", b"\xef\xbb\xbfglobal_step2\n"])
def test_the_folder_that_holds_latest(pointer, tmp_path, monkeypatch):
    for step in (2, 3):
        copy_of("zero2", tmp_path, step)
    (tmp_path / "latest").write_bytes(pointer)
    monkeypatch.chdir(tmp_path)
    assert_holds(harness.convert(".", "universal"), "zero2", 2)
    assert (tmp_path / "latest").read_bytes() == pointer
    assert (tmp_path / "latest_universal").read_text() == "universal"


def test_links_are_followed_and_kept(tmp_path):
    (tmp_path / "source").symlink_to(saved("zero2"))
    (tmp_path / "output").symlink_to(harness.convert(saved("zero2", 2), tmp_path / "large" / "disk"))
    harness.convert(tmp_path / "source", tmp_path / "output")
    assert (tmp_path / "output").is_symlink()
    assert_holds(tmp_path / (tmp_path / "latest_universal").read_text(), "zero2")


@pytest.mark.parametrize(
    ("output", "relation"),
    [
        ("global_step3", "is"),
        ("global_step3/", "is"),
        ("link", "is"),
        ("global_step3/universal", "is inside"),
        ("link/a/b", "is inside"),
        (".", "holds"),
    ],
)
def test_an_output_that_overlaps_the_input(output, relation, tmp_path):
    source = copy_of("zero2", tmp_path)
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"the output {relation} the input"):
        harness.convert(source, f"{tmp_path}/{output}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "file",
    [
        "",
        "notes.txt",
        "tmp/notes.txt",
        "zero/notes.txt",
        "zero/global_step1/mp_rank_00_model_states.pt",
        "mp_rank_00_model_states.pt",
    ],
)
def test_nothing_but_an_earlier_conversion_is_replaced(file, tmp_path):
    kept = tmp_path / "output" / file
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text("mine")
    with pytest.raises(CheckpointError, match="name a new folder"):
        harness.convert(saved("zero2"), tmp_path / "output")
    assert kept.read_text() == "mine"


def test_a_file_that_was_added_to_an_earlier_conversion_is_not_lost(tmp_path):
    output = harness.convert(saved("zero2", 2), tmp_path / "output")
    (output / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"it holds tokenizer\.json"):
        harness.convert(saved("zero2"), output)


@pytest.mark.parametrize("run", ["zero2", "zero3"])
def test_the_stock_converters_output_is_replaced_with_its_temporary_folder(run, tmp_path):
    output = shutil.copytree(run_folder(run) / "stock", tmp_path / "output")
    (output / "tmp/up.weight/0").mkdir(parents=True)
    (output / "tmp/up.weight/0/exp_avg.01").touch()
    harness.convert(saved("zero2-muon"), output)
    assert contents(output) == contents(harness.convert(saved("zero2-muon"), tmp_path / "fresh"))


def test_the_stock_converters_flags(tmp_path, command):
    folders = ("--input_folder", saved("zero3"), f"--output_folder={tmp_path / 'universal'}")
    workers = ("--num_extract_workers", 4, "--num_merge_workers", 2)
    assert command("convert", *folders, *workers, "--keep_temp_folder", "--no_strict", "--inject_missing_state")[0] == 0
    assert_holds(tmp_path / "universal", "zero3")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["global_step3"], "name two folders"),
        (["global_step3", "a", "--output_folder", "b"], "name two folders"),
        (["global_step3", "a", "-j", "0"], "--workers"),
        (["absent", "a"], "absent: no such folder"),
        (["file", "a"], "file: this is a file, not a folder. Only folders of DeepSpeed, DCP or safetensors files"),
        ([".", "a"], "name one of the checkpoints in it: global_step3"),
        (["stale", "a"], "it names 'global_step9', and there is no such folder"),
        (["global_step3", "file/a"], "file/a: cannot be written"),
        (["global_step3", "latest_universal"], "latest_universal"),
    ],
)
def test_bad_input_exits_with_2(arguments, cause, tmp_path, command, monkeypatch):
    copy_of("zero2", tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "stale").mkdir()
    (tmp_path / "stale/latest").write_text("global_step9")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    status, printed = command("convert", *arguments)
    assert status == 2
    assert cause in printed
    assert "Traceback" not in printed
    assert contents(tmp_path) == before


def test_progress_runs_to_the_end_of_each_stage(tmp_path):
    shares = {}

    def note(stage, done, total):
        shares.setdefault(stage, []).append(done / total)

    conversion.convert(saved("zero2"), tmp_path / "universal", progress=note)
    assert list(shares) == ["checking", "writing", "flushing"]
    for reported in shares.values():
        assert reported == sorted(reported)
        assert (reported[0], reported[-1]) == (0, 1)
        assert len(reported) > 2
