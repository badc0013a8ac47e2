"""On a class or a feature that a fix does not know, the run is stock DeepSpeed's, and the fix warns once."""

import importlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from no_harm_features import BF16, FEATURES, FP16, FP32_SUMS, OFFLOAD, TP
from no_harm_runs import Feature, build, step
from packaging.specifiers import SpecifierSet
from plain_training import (
    ADAMW,
    MUON,
    Model,
    config,
    initialize,
    on_ranks,
    train,
    warnings_of_fixes,
    weights,
)

import harness.fixes
from harness.fixes.registry import record

ZERO12 = "deepspeed.runtime.engine:DeepSpeedZeroOptimizer"
ZERO3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
UNFUSED = "deepspeed.runtime.engine:FP16_UnfusedOptimizer"
MUON_OPTIMIZER = "deepspeed.runtime.zero.muon.muon_optimizer:MuonWithAuxAdam"
WITH_MUON = {"optimizer": MUON}
SUBCLASSED = [
    ("muon-clip", ZERO12, Feature(2, WITH_MUON)),
    ("muon-clip", ZERO3, Feature(3, WITH_MUON)),
    ("muon-clip", MUON_OPTIMIZER, Feature(1, WITH_MUON)),
    ("muon-clip", "deepspeed:DeepSpeedEngine", Feature(2, WITH_MUON)),
    ("muon-tp", ZERO12, Feature(2, WITH_MUON | TP)),
    ("muon-accumulation", ZERO12, Feature(2, WITH_MUON | BF16 | FP32_SUMS)),
    ("muon-momentum", ZERO3, Feature(3, WITH_MUON | BF16 | FP32_SUMS, OFFLOAD)),
    ("loss-scale-growth", ZERO3, FEATURES["zero3-growing-scale"]),
    ("adagrad-rebuild", ZERO12, FEATURES["zero2-adagrad"]),
    ("elastic-checkpoint", ZERO12, FEATURES["zero2-elastic_checkpoint"]),
    ("uneven-shards", ZERO3, Feature(3, TP)),
    ("zero0-dummy-step", UNFUSED, Feature(0, BF16)),
    ("zero0-loss-scale", UNFUSED, Feature(0, FP16)),
    ("zero0-tp-norm", UNFUSED, Feature(0, BF16 | TP | {"clip": 0.01})),
]


def put_subclass_in_place(target, **methods):
    module_name, name = target.split(":")
    module = importlib.import_module(module_name)
    setattr(module, name, type(f"Own{name}", (getattr(module, name),), methods | {"__module__": __name__}))


def stock_and_fixed(fix, target, feature, folder):
    harness.fixes.apply(fix)
    put_subclass_in_place(target)
    runs = []
    with warnings_of_fixes() as warned:
        for _ in range(2):
            engine = build(feature, seed=0)
            runs.append([step(engine) for _ in range(4)])
            engine.save_checkpoint(folder)
            harness.fixes.revert()
    return runs, warned


@pytest.mark.parametrize(("fix", "target", "feature"), SUBCLASSED, ids=[f"{c[0]}-{c[1][-8:]}" for c in SUBCLASSED])
def test_a_subclass_is_left_to_upstream(session, tmp_path, fix, target, feature):
    (fixed, stock), warned = on_ranks(session, stock_and_fixed, fix, target, feature, tmp_path)
    assert fixed == stock
    assert len(warned) == (session.environment["deepspeed"] in SpecifierSet(record(fix).needed))
    assert all(f"fix {fix}: it does not cover the class {__name__}.Own" in warning for warning in warned)


def resume_a_subclass(folder):
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    harness.fixes.apply()
    engine, loads = initialize(config(3, ADAMW)), []
    train(engine, 2)
    engine.save_checkpoint(folder)
    harness.convert(folder, folder / "converted")

    def load_state_dict(self, **keywords):
        loads.append(DeepSpeedZeroOptimizer_Stage3.load_state_dict(self, **keywords))

    put_subclass_in_place(ZERO3, load_state_dict=load_state_dict)
    resumed = initialize(config(3, ADAMW, universal=True), Model(seed=1))
    with warnings_of_fixes() as warned:
        for _ in range(2):
            resumed.load_checkpoint(folder)
    return len(loads), torch.equal(weights(resumed), weights(engine)), warned


def test_a_subclass_loads_a_universal_checkpoint_by_its_own_method(session, tmp_path):
    loads, is_restored, (warning,) = on_ranks(session, resume_a_subclass, tmp_path, ranks=1)
    assert (loads, is_restored) == (2, True)
    assert "DeepSpeed's own loader is used" in warning


def save_as_if_under_torchao(folder):
    """TorchAO's formats do not run on a CPU, so only the setting is there."""
    harness.fixes.apply("universal")
    engine = build(Feature(2), seed=0)
    engine._config.quantization_config = SimpleNamespace(torchao=SimpleNamespace(enabled=True))
    with warnings_of_fixes() as warned:
        engine.save_checkpoint(folder)
    return warned


def test_training_in_torchaos_formats_is_left_to_upstream(session, tmp_path):
    (warning,) = on_ranks(session, save_as_if_under_torchao, tmp_path, ranks=1)
    assert "does not cover training in TorchAO's formats" in warning


def pipeline_norm(sections):
    harness.fixes.apply()
    engine = build(Feature(0, sections, model="pipeline"), seed=0)
    step(engine)
    return float(engine.get_global_grad_norm()) / engine.optimizer.loss_scale


def test_zero0_loss_scale_scales_a_whole_pipeline(session):
    """The norm spans the stages, so it is the same at any scale only if the scale has reached them all."""
    scaled = on_ranks(session, pipeline_norm, FP16)
    assert scaled == pytest.approx(on_ranks(session, pipeline_norm, {"fp16": {"enabled": True, "loss_scale": 1}}), 0.01)


def updates_held_at_once():
    """Under offload a rank's share stays on the CPU, and what the exchange returns is on the accelerator."""
    from harness.fixes.muon.exchange import Exchange

    harness.fixes.apply()
    exchange, returned, counts = Exchange._all_to_all, [], []

    def counted(self, *arguments):
        counts.append(sum(any(part() is not None for part in parts) for parts in returned))
        parts = exchange(self, *arguments)
        returned.append([weakref.ref(part) for part in parts])
        return parts

    Exchange._all_to_all = counted
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(16)))
    splits = {"use_default_specs": False, "layer_specs": [{"patterns": ["absent"], "partition_type": "column"}]}
    parallel = {"autotp_size": 2, "partition_config": splits}
    engine = initialize(config(2, MUON, zero=OFFLOAD, tensor_parallel=parallel), model)
    engine.backward(engine(torch.ones(2, 4)).sum())
    engine.step()
    return counts


def test_muon_tp_keeps_no_round_of_updates_beyond_the_next(session):
    counts = on_ranks(session, updates_held_at_once)
    assert len(counts) == 16
    assert max(counts) <= 2
