"""Any input gives a scenario or a clean error."""

import copy
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.commands.check.plan import Choices, plan_check
from harness.errors import ScenarioError
from harness.scenario import models, schema, vocabulary
from harness.scenario.cases import load_file, to_yaml

CONFIGS = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("fixtures/configs/*.json"))]
SCENARIOS = [
    """
model: {type: transformer, heads: 4, kv_heads: 2, frozen: [embed.*]}
optimizer:
  - {params: [matrices], type: muon, lr: 0.02, ns_method: gram}
  - {type: adamw, betas: [0.9, 0.95]}
scheduler: {type: WarmupLR, warmup_max_lr: auto, warmup_num_steps: 8}
phases: [&first {zero: 2, dp: 2, tp: 2}, {<<: *first, resume: native, deepspeed: {fp16: {hysteresis: 1}}}]
precision: fp16
overflow: [2]
expect: [{check: [restore], versions: "<0.20", unless: universal}]
matrix: {clip: [0, 1.0], phases.0.steps: [2]}
""",
    """
model: {type: tensors, shapes: [[3, 4], [5], []], unused: tensors.1.*}
optimizer: {type: sgd, lr: 0.1}
phases: {dp: 2}
fixes: [universal]
marks: [slow]
deepspeed:
  zero_optimization: {stage: 3}
  optimizer: {type: SGD, params: {lr: 0.1}}
  scheduler: {type: StepLR, params: {step_size: 2}}
""",
    "{model: {type: hf, config: {model_type: llama}}, optimizer: {type: 'a:B', c: 1}, phases: {zero: 0, dp: 1}}",
]
SECTIONS = (schema.Scenario, schema.Phase, schema.Expectation, *models.MODELS.values())
WORDS = {key for section in SECTIONS for key in section.model_fields} | {*models.MODELS, *vocabulary.OPTIMIZERS}
WORDS |= {*vocabulary.SCHEDULERS, *re.findall(r"[\w.]+", "".join(SCENARIOS + CONFIGS)), "", "\ud800", "\0", "1e3"}

words = st.sampled_from(sorted(WORDS)) | st.text(max_size=4)
scalars = st.none() | st.booleans() | st.integers(-1, 5) | st.integers() | st.floats() | words
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2), max_leaves=4
)


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


@st.composite
def edited_data(draw, originals):
    data = copy.deepcopy(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        holder, key = draw(st.sampled_from(list(places(data))))
        edit = draw(st.sampled_from(["replace", "add", "remove"]))
        if edit == "remove" and len(holder) > 1:
            del holder[key]
        else:
            holder[draw(words) if edit == "add" and isinstance(holder, dict) else key] = draw(values)
    return json.dumps(data).encode()


@st.composite
def edited_text(draw, originals):
    text = draw(st.sampled_from(originals)).encode()
    start = draw(st.integers(0, len(text)))
    syntax = st.lists(st.sampled_from([*"{}[]:,&*!|>'\"#-?%\\/\t\n ", "<<", "!!", "---"]), max_size=3).map("".join)
    return text[:start] + draw(syntax.map(str.encode) | st.binary(max_size=3)) + text[start + draw(st.integers(0, 9)) :]


def load_config(path):
    return [plan_check(path, Choices()).case]


INPUTS = {
    "bytes": (load_file, st.binary()),
    "scenario-text": (load_file, edited_text(SCENARIOS)),
    "scenario-data": (load_file, edited_data([yaml.safe_load(text) for text in SCENARIOS])),
    "config-text": (load_config, edited_text(CONFIGS)),
    "config-data": (load_config, edited_data([json.loads(text) for text in CONFIGS])),
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    ("examples", "is_seeded"),
    [(150, True), pytest.param(10_000, False, marks=pytest.mark.nightly)],
    ids=["brief", "long"],
)
def test_any_input_gives_a_scenario_or_a_clean_error(tmp_path, kind, examples, is_seeded):
    load, contents = INPUTS[kind]
    path = tmp_path / "input"

    @settings(
        max_examples=examples,
        derandomize=is_seeded,
        database=None,
        deadline=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(contents)
    def holds(content):
        path.write_bytes(content)
        try:
            cases = load(path)
        except ScenarioError as error:
            assert re.match(rf"{re.escape(str(path))}:\d+: \S", str(error))
        else:
            assert to_yaml(cases[0].scenario)  # each run keeps a copy

    holds()


@pytest.mark.parametrize("text", SCENARIOS, ids=["transformer", "tensors", "hf"])
def test_the_originals_are_valid(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    assert load_file(tmp_path / "s.yaml")
