"""What FSDP2 or DDP cannot run, and a move that no converter can make, is refused at its key."""

import pytest

from harness.errors import ScenarioError
from harness.scenario.cases import case_of, load_file

FSDP2, DDP, ZERO2 = {"engine": "fsdp2", "dp": 2}, {"engine": "ddp", "dp": 2}, {"zero": 2, "dp": 2}
TRANSFORMER = {"model": {"type": "transformer", "heads": 4}}
ACCELERATE, TRAINER = {"frontend": "accelerate"}, {"frontend": "trainer"}
UNUSED = {"model": {"type": "tensors", "shapes": [[2, 2], [3]], "unused": ["tensors.1.weight"]}}
MUON = [{"params": "matrices", "type": "muon"}, {"type": "adamw"}]
TORCHS_MUON = [{"params": "matrices", "type": "torch.optim:Muon"}, {"type": "adamw"}]
BUCKET = {"deepspeed": {"zero_optimization": {"reduce_bucket_size": 10}}}

# The phases, other keys, the key that is blamed, and the words of the refusal.
REFUSED = [
    ([FSDP2 | {"engine": "fsdp"}], {}, "engine", "fsdp2"),
    ([FSDP2 | {"zero": 3}], {}, "phases.0", "'zero' is DeepSpeed's stage, and fsdp2 has none"),
    ([{"dp": 2}], {}, "zero", "the key 'zero' is required"),
    ([ZERO2 | {"replicas": 2}], {}, "replicas", "needs 'engine: fsdp2'"),
    ([DDP | {"replicas": 2}], {}, "replicas", "this needs 'engine: fsdp2'"),
    ([FSDP2 | {"dp": 3, "replicas": 2}], {}, "replicas", "3 DP ranks cannot be divided into 2 replicas"),
    ([FSDP2 | {"pp": 2}], TRANSFORMER, "pp", "needs 'engine: deepspeed'"),
    ([FSDP2 | {"zero_init": True}], {}, "zero_init", "needs 'engine: deepspeed', and the phase has fsdp2"),
    ([DDP | BUCKET], {}, "deepspeed", "the phase has ddp"),
    ([ZERO2, FSDP2], BUCKET, "deepspeed", "phase 1 has 'engine: fsdp2', which reads no DeepSpeed config"),
    ([ZERO2, DDP], {"precision": "fp16"}, "precision", "fp16 needs DeepSpeed's loss scaler"),
    ([FSDP2], {"optimizer": {"type": "rprop"}}, "type", "Rprop cannot step DTensors"),
    ([FSDP2], {"optimizer": TORCHS_MUON}, "type", "use 'type: muon'"),
    ([FSDP2], {"model": {"type": "tensors", "shapes": [[2], []]}}, "engine", "a parameter of no dimensions"),
    ([DDP | {"tp": 2}], TRANSFORMER, "tp", "DDP splits no layer"),
    ([FSDP2 | {"tp": 2}], {"model": {"type": "transformer", "heads": 4, "kv_heads": 1}}, "tp", "cut a head in two"),
    ([FSDP2 | {"tp": 2}], TRANSFORMER | {"optimizer": MUON, "orthogonalize": "per-shard"}, "orthogonalize", "whole"),
    ([FSDP2 | {"tp": 2}], TRANSFORMER | ACCELERATE, "tp", "Accelerate splits only"),
    ([FSDP2 | {"replicas": 2}], TRAINER, "replicas", "at least two shards"),
    ([FSDP2, FSDP2 | {"load": {"optimizer_states": False}}], ACCELERATE, "load", "always loads everything"),
    ([FSDP2], TRAINER | {"scheduler": {"type": "WarmupLR"}}, "type", "only from a DeepSpeed config"),
    ([FSDP2, DDP], TRAINER, "engine", "saved without names"),
    ([ZERO2, FSDP2 | {"resume": "direct"}], {}, "resume", "FSDP2 DP2 cannot read the files of ZeRO-2 DP2"),
    ([DDP, ZERO2 | {"resume": "direct"}], {}, "resume", "ZeRO-2 DP2 cannot read the files of DDP DP2"),
    ([FSDP2, ZERO2], UNUSED, "zero", "leaves unused parameters alone"),
    ([DDP, {"zero": 0, "dp": 1}], {"optimizer": {"type": "adafactor"}}, "engine", "Adafactor's factors"),
    ([DDP, ZERO2 | {"load": {"module_only": True}}], {"optimizer": {"type": "adafactor"}}, "engine", "factors"),
]
ALLOWED = [
    ([FSDP2 | {"replicas": 2}], {}),
    ([ZERO2 | BUCKET, FSDP2], {}),
    ([DDP], {"optimizer": {"type": "rprop"}}),
    ([FSDP2], {"optimizer": TORCHS_MUON, "checks": ["convert", "restore", "continue"]}),
    ([FSDP2, DDP | {"resume": "direct"}], {}),
    ([FSDP2, {"zero": 0, "dp": 1}], UNUSED),
    ([FSDP2, ZERO2 | {"load": {"optimizer_states": False}}], UNUSED),
]


def scenario_of(phases, keys):
    (case,) = case_of({"phases": phases, "optimizer": {"type": "adamw"}} | keys)
    return case.scenario


@pytest.mark.parametrize(("phases", "keys", "key", "words"), REFUSED, ids=[row[-1] for row in REFUSED])
def test_it_is_refused_at_its_key(phases, keys, key, words):
    with pytest.raises(ScenarioError, match=rf"\b{key}: .*{words}"):
        scenario_of(phases, keys)


@pytest.mark.parametrize(("phases", "keys"), ALLOWED)
def test_what_a_refusal_advises_is_accepted(phases, keys):
    engines = [phase.engine for phase in scenario_of(phases, keys).phases]
    assert engines == [phase.get("engine", "deepspeed") for phase in phases]


def test_a_refusal_names_the_file_and_the_line(tmp_path):
    file = tmp_path / "hsdp.yaml"
    file.write_text("optimizer: {type: adamw}\nphases:\n  - engine: fsdp2\n    dp: 3\n    replicas: 2\n")
    with pytest.raises(ScenarioError, match=r"hsdp\.yaml:5"):
        load_file(file)
