"""Report files, and the promise that the JSON format only grows."""

import json
import math

import pytest
import report_samples as samples

from harness.errors import HarnessError, InputError
from harness.report import html, markdown
from harness.report.files import check_writable, write_json, write_text
from harness.runner.suite import gather_cases, run_cases


def typed_fields(value, path=""):
    """Every field's path, with the JSON type that it has where it is not null."""
    found = {(path, "number" if type(value) in (int, float) else type(value).__name__)} - {(path, "NoneType")}
    if isinstance(value, dict):
        found |= {(f"{path}.{key}", "present") for key in value}
        found = found.union(*(typed_fields(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        found = found.union(*(typed_fields(item, f"{path}[]") for item in value))
    return found


@pytest.fixture(scope="module")
def today(session):
    return run_cases(gather_cases([samples.FIXTURES / "stock-muon.yaml", samples.FIXTURES / "idle-clip.yaml"]), session)


def test_todays_json_has_every_field_of_version_1(today, tmp_path):
    write_json(tmp_path / "report.json", today.to_json())
    new, old = (
        json.loads(path.read_text()) for path in (tmp_path / "report.json", samples.FIXTURES / "version-1.json")
    )
    assert new["version"] == old["version"] == 1
    # The shared session looks for no cures.
    assert typed_fields(old) - typed_fields(new) <= {(".results[].cure[]", "str")}


def test_todays_results_have_the_axes_of_each_phase(today):
    assert today.to_json()["results"][0]["axes"] == [
        {"engine": "deepspeed", "zero": 3, "dp": dp, "tp": 1, "ep": 1, "pp": 1, "sp": 1, "replicas": 1, "accumulate": 1}
        for dp in (2, 1)
    ]


def test_todays_results_can_be_shown(today):
    assert f'<time datetime="{today.started}">20' in html.render(today)
    assert 'class="edge"' in html.render(today)
    assert "the clip never fired" in markdown.render(today)


def test_json_stays_strict_with_any_number_or_text(tmp_path):
    report = samples.hostile()
    report.results[0].steps[0].lr = [math.nan, math.inf, -math.inf]
    write_json(tmp_path / "report.json", report.to_json())
    (first, *_) = json.loads((tmp_path / "report.json").read_bytes(), parse_constant=pytest.fail)["results"]
    assert first["steps"][0]["lr"] == ["nan", "inf", "-inf"]
    assert first["name"] == samples.HOSTILE


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "this is a folder"),
        ("/", "this is a folder"),
        ("scenario.yaml", "would overwrite"),
        ("scenario.yaml/report.json", "not a writable folder"),
        ("x" * 300, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_destination_is_refused_before_the_run(tmp_path, name, cause):
    (tmp_path / "scenario.yaml").touch()
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name)


def test_a_file_is_written_into_a_new_folder_and_through_a_link(tmp_path):
    path, link = tmp_path / "new" / ("x" * 255), tmp_path / "link"
    check_writable(path)
    write_text(path, "first")
    link.symlink_to(path)
    write_text(link, "second")
    assert path.read_text() == "second"
    assert list(path.parent.iterdir()) == [path]


def test_a_write_that_fails_keeps_the_earlier_report(tmp_path, monkeypatch):
    def half_written(self, data):
        with self.open("wb") as file:
            file.write(data[:2])
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.html"
    write_text(path, "earlier")
    monkeypatch.setattr(type(path), "write_bytes", half_written)
    with pytest.raises(HarnessError, match="No space left"):
        write_text(path, "later")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
