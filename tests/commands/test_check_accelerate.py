"""What `roundtrip check` makes of an Accelerate config."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.commands.check import wording
from harness.commands.check.command import command
from harness.commands.check.plan import Choices, plan_check
from harness.commands.check.reading import read_config
from harness.commands.check.trial import try_plan
from harness.errors import ScenarioError
from harness.runner.suite import Listener
from harness.scenario.settings import setting

SAMPLE = Path(__file__).parents[2] / "fixtures" / "configs" / "accelerate-zero3.yaml"
HEAD = "distributed_type: DEEPSPEED\n"
NAMING = HEAD + "deepspeed_config:\n  deepspeed_config_file: configs/ds.json\n"


@pytest.fixture
def plan(tmp_path):
    def plan(text, named=None, name="launch.yaml", **choices):
        (folder := tmp_path / "configs").mkdir(exist_ok=True)
        (folder / "ds.json").write_text(json.dumps(named or {"zero_optimization": {"stage": 1}}, indent=1))
        (folder / name).write_text(text)
        return plan_check(folder / name, Choices(**choices))

    return plan


def test_the_sample_gives_trainers_run():
    made = plan_check(SAMPLE, Choices())
    scenario = made.case.scenario
    assert [str(phase) for phase in scenario.phases] == ["ZeRO-3 DP2 x2", "ZeRO-3 DP2 x2", "ZeRO-3 DP3 x2"]
    assert all(phase.zero_init for phase in scenario.phases)
    assert (scenario.frontend, scenario.precision) == ("trainer", "bf16")
    assert scenario.scheduler.type == "transformers:get_linear_schedule_with_warmup"
    assert "num_processes" in [change.key for change in made.notes.substitutions]
    assert (made.notes.undecided, made.notes.warnings) == ([], [])


def test_the_sample_runs(session):
    advice = try_plan(plan_check(SAMPLE, Choices(start={"dp": 1}, target={}, model="mlp")), session, Listener())
    assert advice.exit_status == 0, wording.verdict_lines(advice)
    assert "under Trainer keeps this run's state" in wording.verdict_lines(advice)[0]
    assert [step.lr[0] for step in advice.stock.steps] == pytest.approx([0, 2e-4, 4e-4, 6e-4, 8e-4, 1e-3])


@pytest.mark.nightly  # it imports Accelerate into the tests' own process
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"zero_stage": 0, "gradient_clipping": 0.0, "gradient_accumulation_steps": 3},
        {"zero_stage": 3, "offload_optimizer_device": "cpu", "offload_param_device": "cpu"},
        {"zero_stage": 3, "zero3_save_16bit_model": True, "zero3_init_flag": False},
    ],
)
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_config_is_the_one_that_accelerate_makes(tmp_path, settings, precision):
    from accelerate import DeepSpeedPlugin

    plugin = DeepSpeedPlugin(**settings)
    plugin.set_mixed_precision(precision)
    given = {"distributed_type": "DEEPSPEED", "mixed_precision": precision, "deepspeed_config": settings}
    (path := tmp_path / "launch.json").write_text(json.dumps(given))
    draft = read_config(path)

    def leaves(section, prefix=""):
        for key, value in section.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    def in_force(config):
        found = {key: value for key, value in leaves(config) if value not in (None, "none") and value is not False}
        return {key: value for key, value in found.items() if not key.startswith(("train_", "steps_per_print"))}

    assert in_force(draft.rest) == in_force(plugin.deepspeed_config)
    assert (draft.has_zero_init and draft.get("zero_optimization.stage") == 3) == plugin.zero3_init_flag


@pytest.mark.parametrize(
    ("text", "precision", "stage"),
    [
        ("mixed_precision: no\n", "fp32", 2),
        ("mixed_precision: 'BF16'\ndeepspeed_config: {zero_stage: '1'}\n", "bf16", 1),
        ("deepspeed_config: {zero_stage: 0, mixed_precision: fp16}\n", "fp16", 0),
        ("fp16: true\ndeepspeed_config:\n", "fp16", 2),
    ],
)
def test_spellings_that_accelerate_takes(plan, text, precision, stage):
    scenario = plan(HEAD + text, name="launch").case.scenario
    assert (scenario.precision, scenario.phases[0].zero) == (precision, stage)


def test_a_named_file_is_found_above_and_filled_as_accelerate_fills_it(plan):
    named = {"zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "auto"}, "overlap_comm": True}}
    made = plan(NAMING, named)
    assert made.config.name == "launch.yaml"
    assert made.case.scenario.phases[0].zero == 2
    assert setting(made.case.scenario.deepspeed, "zero_optimization.overlap_comm") is True
    assert setting(made.case.scenario.deepspeed, "zero_optimization.offload_optimizer.device") == "none"


def test_a_mistake_in_the_named_file_is_shown_at_its_line(plan):
    with pytest.raises(ScenarioError, match=r"ds\.json:8: .*expected a number"):
        plan(NAMING, {"zero_optimization": {"stage": 1}, "optimizer": {"type": "AdamW", "params": {"lr": "3e-4"}}})


def test_the_named_file_is_not_overwritten(plan, tmp_path):
    config = plan(NAMING).config
    done = CliRunner().invoke(command, [str(config), "--json", str(config.with_name("ds.json"))])
    assert "would overwrite the config" in str(done.exception)


@pytest.mark.parametrize(
    ("text", "key", "decides"),
    [
        ("parallelism_config: {parallelism_config_sp_size: 2, parallelism_config_tp_size: 1}", "sp_size", True),
        ("mixed_precision: fp8", "mixed_precision", True),
        ("deepspeed_config: {offload_optimizer_device: nvme}", "offload_optimizer.device", True),
        ("dynamo_config: {dynamo_backend: INDUCTOR}", "dynamo_config", False),
        ("deepspeed_config: {deepspeed_moe_layer_cls_names: Block}", "moe_layer_cls_names", False),
        ("num_machines: 4", "num_machines", False),
    ],
)
def test_what_is_left_out_is_said(plan, text, key, decides):
    notes = plan(HEAD + text).notes
    (note,) = notes.unchecked
    assert note.partition(":")[0].endswith(key)
    assert bool(notes.undecided) is decides


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("deepspeed_config: {zero_stag: 3}", "does not reach DeepSpeed. Did you mean 'zero_stage'?"),
        ("zero_stage: 3", "It belongs under deepspeed_config"),
    ],
)
def test_a_key_that_accelerate_does_not_read_draws_a_warning(plan, text, warning):
    (found,) = plan(HEAD + text).notes.warnings
    assert warning in found


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("num_processes: 2\ndistributed_type: FSDP\n", "2: distributed_type: this Accelerate config is for 'FSDP'"),
        ("distributed_type: NO\n", "1: .*is for one process"),
        ("deepspeed_config: {zero_stage: 2}\n", "1: distributed_type: Accelerate needs this key"),
        ("optimizer: {type: adamw}\n", "1: this is neither an Accelerate config"),
        (HEAD + "deepspeed_config: ds.json\n", "2: deepspeed_config: expected a mapping"),
        (HEAD + "deepspeed_config:\n  zero_stage: 4\n", "3: .*expected 0, 1, 2 or 3"),
        (HEAD + "deepspeed_config:\n  offload_param_device: gpu\n", "3: .*unknown device 'gpu'"),
        (HEAD + "mixed_precision: bfloat16\n", "2: .*did you mean 'bf16'"),
        (NAMING + "mixed_precision: bf16\n", "4: mixed_precision: Accelerate refuses this beside"),
        (NAMING.replace("ds.json", "absent.json"), "3: .*'configs/absent.json' is not found"),
    ],
)
def test_a_bad_config_is_refused_at_its_line(plan, text, error):
    with pytest.raises(ScenarioError, match=rf"launch\.yaml:{error}"):
        plan(text)
