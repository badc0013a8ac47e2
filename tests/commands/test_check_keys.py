"""What `roundtrip check` says of a key is what DeepSpeed does with it, and a pass covers all that decides a resume."""

import json

import pytest
from packaging.version import Version

from harness.commands.check import keys, wording
from harness.commands.check.plan import Choices, plan_check
from harness.commands.check.trial import Advice
from harness.engines.deepspeed.config import engine_config
from harness.errors import ScenarioError
from harness.launch.jobs import Job
from harness.results import Result

SOUND = {"gradient_clipping": 1.0, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}


def nested(key, value):
    section, _, rest = key.partition(".")
    return {section: nested(rest, value) if rest else value}


@pytest.fixture
def plan(tmp_path):
    def plan(key, value, **choices):
        config = dict(SOUND)
        for name, section in nested(key, value).items():
            config[name] = config.get(name, {}) | section if isinstance(section, dict) else section
        if "optimizer" in config:
            config["optimizer"].setdefault("type", "AdamW")
        (path := tmp_path / "ds.json").write_text(json.dumps(config))
        return plan_check(path, Choices(**choices))

    return plan


def advice_on(plan, stock="passed", **fields):
    return Advice(plan, {"deepspeed": "0"}, Result("stock", stock, **fields), Result("fixed", "passed", **fields))


def ask_deepspeed(session, folder, function, **arguments):
    outcome = session.launcher.run(Job("ask", f"config_keys:{function}", arguments, folder, 300))
    assert outcome.crash is None
    return outcome.value


def test_the_keys_that_it_knows_are_those_that_deepspeed_looks_for(session, tmp_path):
    later = {"hifloat8", "low_precision"} if Version(session.environment["deepspeed"]) < Version("0.20.4") else set()
    assert set(keys.top_level_keys()) - later == ask_deepspeed(session, tmp_path, "looked_for")


def test_the_keys_that_it_calls_rejected_are_rejected(session, tmp_path):
    configs = {key: nested(key, False) for key in keys.RETIRED.split()}
    assert sorted(ask_deepspeed(session, tmp_path, "rejected", configs=configs)) == sorted(keys.rejected_keys())
    assert sorted(keys.rejected_keys()) == sorted(configs)


@pytest.mark.parametrize("value", [{}, {"enabled": "auto"}, {"enabled": False}, "auto", None])
@pytest.mark.parametrize("key", ["amp", "elasticity", "sparse_gradients", "zero_optimization.mics_shard_size"])
def test_a_rejected_key_reaches_deepspeed_whatever_its_value(plan, key, value):
    made = plan(key, value)
    (warning,) = made.notes.warnings
    assert f"rejects a config that has {key}" in warning
    config, (section, _, name) = engine_config(made.case.scenario, 0, 1000, None), key.rpartition(".")
    assert name in (config[section] if section else config)


def test_a_release_that_still_reads_such_a_key_runs_without_it(plan, monkeypatch):
    monkeypatch.setattr(keys, "rejected_keys", list)
    made = plan("nebula", {"enabled": True, "persistent_storage_path": "mine"})
    assert (made.notes.warnings, made.notes.undecided) == ([], ["nebula"])
    assert "nebula" not in made.case.scenario.deepspeed


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pipeline", {"stages": 2}),
        ("sequence_parallel_size", 2),
        ("checkpoint.writer", {"type": "python"}),
        ("checkpoint.writer", {"decoupled": False}),
        ("checkpoint.use_node_local_storage", True),
        ("datastates_ckpt", {"host_cache_size": 0}),
        ("data_efficiency", {"enabled": False, "data_routing": {"random_ltd": {"enabled": True}}}),
        ("compile", {"deepcompile": True}),
        ("torch_autocast", {"enabled": True, "dtype": "float16"}),
        ("data_types.grad_accum_dtype", "fp16"),
        ("bf16.bf16_optimizer_states", True),
        ("optimizer.params.amsgrad", True),
        ("optimizer.params.fp32_optimizer_states", False),
        ("zero_optimization.zenflow", {"overlap_step": False}),
        ("zero_optimization.zero_hpz_partition_size", 2),
        ("zero_optimization.zero_quantized_nontrainable_weights", True),
        ("zero_optimization.offload_optimizer.super_offload", True),
        ("zero_optimization.offload_param.device", "nvme"),
    ],
)
def test_no_verdict_without_a_setting_that_decides_what_is_saved(plan, key, value):
    advice = advice_on(plan(key, value))
    assert (advice.exit_status, advice.to_json()["undecided"]) == (3, [key])
    assert wording.verdict_lines(advice)[0].startswith(f"No verdict on this config: the check left out {key},")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_parallel", {"enabled": False, "autoep_size": 2}),
        ("activation_checkpointing", {"partition_activations": True}),
        ("quantization", {"subchannel": {"enabled": True}}),
        ("deterministic_mode", True),
        ("seq_parallel_communication_data_type", "bf16"),
        ("data_parallel_size", 8),
        ("compile", {"deepcompile": False, "double_buffer": True}),
        ("torch_autocast", {"enabled": True, "dtype": "bfloat16"}),
        ("data_types.grad_accum_dtype", "torch.float32"),
        ("data_types.param_dtype", "bfloat16"),
        ("communication_data_type", "fp16"),
        ("optimizer.params.bias_correction", False),
        ("zero_optimization.zero_quantized_gradients", True),
        ("zero_optimization.zero_hpz_partition_size", "auto"),
    ],
)
def test_a_setting_that_decides_nothing_leaves_the_verdict_and_is_not_called_ignored(plan, key, value):
    advice = advice_on(plan(key, value))
    assert (advice.exit_status, advice.notes.warnings) == (0, [])


def test_what_decides_only_on_some_routes(plan):
    assert plan("checkpoint.load_universal", True).notes.undecided == []
    assert plan("checkpoint.load_universal", True, target={}).notes.undecided == ["checkpoint.load_universal"]
    key = "tensor_parallel.vocab_parallel_embedding"
    assert plan(key, True).notes.undecided == []
    assert plan(key, True, target={"tp": 2}).notes.undecided == [key]


def test_a_failure_stands_whatever_was_left_out(plan):
    advice = advice_on(plan("pipeline", {"stages": 2}), stock="failed")
    assert advice.exit_status == 1
    assert "left out pipeline" in wording.verdict_lines(advice)[-1]


def test_state_that_was_not_compared_is_under_the_verdict(plan):
    advice = advice_on(plan("steps_per_print", 1), not_compared=["<engine> lock: it cannot be read"])
    assert wording.verdict_lines(advice)[1:] == ["Not compared:", "  <engine> lock: it cannot be read"]


def test_a_clip_among_the_optimizers_options_is_refused_as_deepspeed_refuses_it(plan):
    with pytest.raises(ScenarioError, match="max_grad_norm: DeepSpeed rejects it"):
        plan("optimizer.params.max_grad_norm", 1.0)
