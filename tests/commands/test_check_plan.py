"""What `roundtrip check` makes of a config, and that it owns up to every change."""

import json
import sys
from pathlib import Path

import pytest

from harness.commands.check.layouts import parse_layout
from harness.commands.check.models import parse_model
from harness.commands.check.optimizers import parse_optimizer
from harness.commands.check.plan import Choices, plan_check
from harness.engines.deepspeed.config import engine_config
from harness.errors import ScenarioError
from harness.scenario.settings import setting

CONFIGS = Path(__file__).parents[2] / "fixtures" / "configs"
MUON = {"type": "Muon", "params": {"lr": 0.02, "adam_lr": 1e-5}}
UNTRIED = {
    "zero_optimization": {"stage": 3, "zero_quantized_weights": True, "zero_hpz_partition_size": 8, "zenflow": {}},
    "optimizer": {"type": "AdamW", "params": {"bias_correction": False}},
    "tensor_parallel": {"autotp_size": 8, "tp_overlap_comm": True},
    "checkpoint": {"load_universal": True, "writer": {"type": "fast"}},
    "communication_data_type": "fp16",
    "gradient_accumulation_steps": 16,
    "wandb": {"enabled": True},
    "pipeline": {"stages": 2},
}


@pytest.fixture
def plan(tmp_path):
    def plan(config, **choices):
        (path := tmp_path / "ds.json").write_text(json.dumps(config, indent=1))
        return plan_check(path, Choices(**choices))

    return plan


def leaves(section, prefix=""):
    for key, value in section.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]


@pytest.mark.parametrize(
    "config", [UNTRIED, *(json.loads(path.read_text()) for path in sorted(CONFIGS.glob("*.json")))]
)
def test_each_setting_reaches_the_engine_or_is_listed(plan, config):
    made = plan(config)
    scenario = made.case.scenario
    options = {key: value for group in scenario.optimizer for key, value in group.options.items()}
    options |= {"muon_lr": scenario.optimizer[0].options.get("lr"), "adam_lr": options.get("lr")}
    engine = engine_config(scenario, 0, 1000, {"type": config["optimizer"]["type"], "params": options})
    listed = [change.key for change in made.notes.substitutions]
    listed += [note.partition(":")[0] for note in made.notes.unchecked]
    for key, value in leaves(config):
        if not any(f"{key}.".startswith(f"{name}.") for name in listed) and not key.endswith("nvme_path"):
            assert setting(engine, key) == value, key


def test_nothing_is_written_to_the_users_storage_or_accounts(plan):
    config = json.loads((CONFIGS / "zero3-auto-offload.json").read_text()) | {"wandb": {"enabled": True}}
    raw = plan(config).case.scenario.deepspeed
    assert "wandb" not in raw
    assert raw["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}


@pytest.mark.parametrize(
    ("section", "group"),
    [
        ({"type": "Adam"}, {"type": "AdamW", "weight_decay": 0.0}),
        ({"type": "adam", "params": {"adam_w_mode": False}}, {"type": "Adam", "weight_decay": 0.0}),
        ({"type": "AdamW", "params": {"adam_w_mode": False, "torch_adam": True}}, {"type": "AdamW"}),
        ({"type": "lion", "params": {"weight_decay": "auto"}}, {"type": "Lion", "weight_decay": 0.01}),
        ({"type": "Lamb", "params": {"max_coeff": 0.3, "eps_inside_sqrt": False}}, {"type": "Lamb", "max_coeff": 0.3}),
        ({"type": "SGD", "params": {"lr": 0.5}}, {"type": "SGD", "lr": 0.5}),
    ],
)
def test_the_optimizer_is_the_one_that_deepspeed_would_build(plan, section, group):
    (found,) = plan({"optimizer": section}).case.scenario.optimizer
    assert found.model_dump(exclude_none=True) == group


@pytest.mark.parametrize(
    ("config", "torch_adam"),
    [
        ({"optimizer": {"type": "AdamW"}}, False),
        ({"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}, True),
        ({"zero_optimization": {"stage": 2}}, True),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, False),
    ],
)
def test_the_kernels_are_the_real_runs(plan, config, torch_adam):
    assert plan(config).case.scenario.deepspeed["optimizer"]["params"]["torch_adam"] is torch_adam


def test_newton_schulz_is_the_real_runs(plan):
    assert plan({"optimizer": MUON}).case.scenario.kernels == "native"


@pytest.mark.parametrize(
    ("config", "chosen", "precision"),
    [
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, None, "bf16"),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, "fp32", "fp32"),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": True}}, None, "fp16"),
        ({"bfloat16": {"enabled": True}}, None, "bf16"),
        ({"fp16": {"enabled": "false"}}, None, "fp32"),
    ],
)
def test_precision(plan, config, chosen, precision):
    assert plan(config, precision=chosen).case.scenario.precision == precision


@pytest.mark.parametrize(
    ("start", "target", "layouts"),
    [
        (None, None, ["ZeRO-2 DP2", "ZeRO-2 DP2", "ZeRO-2 DP3"]),
        (None, {}, ["ZeRO-2 DP2", "ZeRO-2 DP2"]),
        (parse_layout("tp=3"), parse_layout("ZeRO=3, tp = 1"), ["ZeRO-2 DP2 TP3", "ZeRO-2 DP2 TP3", "ZeRO-3 DP2"]),
    ],
)
def test_layouts(plan, start, target, layouts):
    scenario = plan({"zero_optimization": {"stage": 2}}, start=start, target=target).case.scenario
    assert [str(phase) for phase in scenario.phases] == layouts


def test_auto_over_different_rates_is_left_to_a_front_end(plan):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    scenario = plan({"optimizer": MUON, "scheduler": scheduler}).case.scenario
    assert scenario.frontend == "accelerate"
    assert scenario.scheduler.options == {"warmup_max_lr": "auto", "warmup_num_steps": 5}


def test_without_a_scheduler_it_runs_trainers_or_says_that_it_ran_none(plan, monkeypatch):
    config = {"gradient_clipping": 0}
    assert plan(config).case.scenario.scheduler.type == "transformers:get_linear_schedule_with_warmup"
    asked = plan(config, constant_rate=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for made, why in ((asked, "--constant-rate"), (plan(config), "not installed")):
        assert made.case.scenario.scheduler is None
        assert why in made.notes.unchecked[0]


@pytest.mark.parametrize(
    ("config", "is_prepared"),
    [
        ({"gradient_clipping": 0}, True),
        ({"optimizer": {"type": "AdamW"}}, False),
        ({"optimizer": {"type": "SGD"}}, False),
    ],
)
def test_accelerate_prepares_the_scheduler_unless_the_config_names_the_optimizer(plan, config, is_prepared):
    assert plan(config, frontend="accelerate").case.scenario.prepares_scheduler is is_prepared


def test_no_clip_stays_no_clip_and_draws_no_warning(plan):
    made = plan({"gradient_clipping": 0})
    assert (made.case.scenario.clip, made.notes.warnings) == (0, [])


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"optimizer": MUON, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}}, "every group"),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 99}}}, "peaks at 0.001"),
        ({"optimizer": MUON, "zero_optimization": {"stage": 3}}, "reduce_scatter"),
        ({"optimizer": {"type": "Adam", "params": {"weight_decay": 0.1}}}, "as AdamW"),
        ({"gradient_clipping": None}, "clips at 1.0"),
        ({"zero_optimisation": {"stage": 3}}, "Did you mean 'zero_optimization'?"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}, "all fixed"),
    ],
)
def test_traps(plan, config, warning):
    (found,) = plan({"gradient_clipping": 1.0} | config).notes.warnings
    assert warning in found


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"model_type": "llama"}, "2: .*not a DeepSpeed config"),
        ({"optimizer": {"type": "OneBitLamb"}}, "3: .*no reference for DeepSpeed's OneBitLamb"),
        ({"optimizer": {"type": "AdamV"}}, "3: .*did you mean 'Adam"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "3e-4"}}}, "5: .*expected a number"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 9}}}, "5: .*did you mean 'warmup_num_steps'"),
        ({"zero_optimization": {"stage": 4}}, "3: .*expected 0, 1, 2 or 3"),
        ({"zero_optimization": 2}, "2: .*expected a JSON object"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "6: .*only one of them"),
    ],
)
def test_a_bad_config_is_refused_at_its_line(plan, config, error):
    with pytest.raises(ScenarioError, match=rf"ds\.json:{error}"):
        plan(config)


@pytest.mark.parametrize(
    ("parse", "text", "error"),
    [
        (parse_layout, "zero=4", "from 0 to 3"),
        (parse_layout, "dpp=2", "did you mean 'dp'"),
        (parse_layout, "dp=2,dp=3", "twice"),
        (parse_layout, "3", "such as zero=3"),
        (parse_optimizer, "moun+adamw", "did you mean 'muon'"),
        (parse_optimizer, "adamw+muon", "as in muon"),
        (parse_model, "lama", "did you mean 'llama'"),
        (parse_model, "{type: mlp", "invalid YAML"),
    ],
)
def test_bad_options(parse, text, error):
    with pytest.raises(ValueError, match=error):
        parse(text)
