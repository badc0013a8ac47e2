"""Wherever stock DeepSpeed is right the fixes are too, and a run that no fix concerns keeps every bit."""

import re

import pytest
from no_harm_features import FEATURES
from no_harm_runs import ON_ONE_RANK, RESUMES, harms, run_side
from plain_training import compiled_adams

EVERY_DAY = ("zero2-fp16", "zero3-hpz", "zero1-muon-pipeline-unclipped")


def both_sides(session, feature, folder, plant=None):
    if feature.needs_compiler:
        session.prepare(compiled_adams())
    stock = run_side(session, feature, "none", folder)
    assert "train" in stock.steps, f"stock DeepSpeed cannot train this, so it shows nothing: {stock.crashes}"
    return stock, run_side(session, feature, "all", folder, plant, stock)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in EVERY_DAY else pytest.mark.nightly) for name in FEATURES]
)
def test_the_fixes_do_no_harm(session, tmp_path, record_property, name):
    feature = FEATURES[name]
    stock, fixed = both_sides(session, feature, tmp_path)
    for label, side in (("stock", stock), ("fixed", fixed)):
        record_property(f"{label} resumes", " ".join(filter(side.resumes, RESUMES)))
        record_property(f"{label} runs on one rank", ON_ONE_RANK in side.steps)
        record_property(f"{label} crashes", side.crashes)
    assert harms(feature, stock, fixed) == []
    assert fixed.resumes("native"), f"a case that cannot resume shows little: {fixed.crashes}"
    if feature.changed_by:
        assert stock.steps["train"] != fixed.steps["train"], f"{feature.changed_by} changes nothing here"
    left_by = re.findall(r"fix (\S+): it does not cover (?!this checkpoint)", " ".join(fixed.warned))
    assert set(left_by) == set(feature.left_by)


def forget_the_states():
    from harness.fixes.universal.loader import Loader

    Loader._load_states = lambda *_: None


def clip_every_run_as_muons():
    from harness.fixes.muon import clipping

    clipping._muon_groups = lambda optimizer: [0]
    clipping._run_waiting_muon = lambda *_: None


def take_all_for_known():
    from harness.fixes import coverage

    coverage.unknown_around_muon = lambda optimizer: None


@pytest.mark.parametrize(
    ("name", "plant", "harm"),
    [
        ("zero2-fp32", forget_the_states, "the our-converter resume is right only without the fixes"),
        pytest.param("zero2-fp16", clip_every_run_as_muons, "train is not bit-identical", marks=pytest.mark.nightly),
        pytest.param(
            "zero2-muon-fp16-autocast", take_all_for_known, "train is not bit-identical", marks=pytest.mark.nightly
        ),
    ],
)
def test_a_planted_harm_is_found(session, tmp_path, name, plant, harm):
    feature = FEATURES[name]
    assert any(found.startswith(harm) for found in harms(feature, *both_sides(session, feature, tmp_path, plant)))
