"""What cannot run with experts, a pipeline or Ulysses is refused at its key."""

import pytest

from harness.errors import ScenarioError
from harness.scenario import parallelism
from harness.scenario.cases import case_of

MOE, TRANSFORMER = {"type": "moe"}, {"type": "transformer"}
MIXTRAL, LLAMA = ({"type": "hf", "config": {"model_type": name}} for name in ("mixtral", "llama"))
MUON = [{"params": "matrices", "type": "muon"}, {"type": "adamw"}]
EP, PP, SP = ({"zero": 1, "dp": 2, axis: 2} for axis in ("ep", "pp", "sp"))
AUTOEP = {"expert_parallel": {"enabled": True}}
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
RISING = {"type": "WarmupLR", "warmup_max_lr": [0.1, 0.2]}

# The model, the phases, other keys, and the words of the refusal.
REFUSED = [
    (MOE, [EP | {"dp": 3}], {}, "2 does not divide 3"),
    (MOE | {"experts": 3}, [EP], {}, "3 experts cannot be divided among 2 EP ranks"),
    (MOE | {"top_k": 5}, [EP], {}, "cannot go to 5 of 4 experts"),
    (MOE, [EP | {"zero": 3}], {}, "only AutoEP runs at ZeRO-3"),
    (MOE, [EP, {"engine": "ddp", "dp": 1}], {}, "ddp"),
    (MOE, [EP], {"frontend": "trainer"}, "experts only with 'frontend: deepspeed'"),
    (MOE, [EP], {"deepspeed": AUTOEP}, "AutoEP is for Transformers' models"),
    (MOE, [EP], {"deepspeed": {"zero_optimization": {"reduce_scatter": False}}}, "needs reduce_scatter"),
    (MOE, [EP], {"optimizer": MUON, "scheduler": RISING}, "give one number"),
    (MOE, [EP], {"optimizer": MUON, "precision": "bf16", "deepspeed": IN_FP32}, "DeepSpeed refuses Muon"),
    (MOE | {"frozen": ["*experts.1.*"]}, [EP], {}, "must be trained alike"),
    (MOE | {"frozen": ["*experts.*"]}, [EP], {}, "every expert is frozen"),
    (MOE, [PP], {}, "no list of layers"),
    (TRANSFORMER, [EP], {}, "has no experts"),
    (LLAMA, [EP], {}, "this model is llama"),
    (MIXTRAL, [EP | {"tp": 2}], {}, "'tp' and 'ep'"),
    (MIXTRAL, [EP, {"zero": 1, "dp": 1, "tp": 2}], {}, "experts with 'tp'"),
    (MIXTRAL, [EP | {"zero": 3, "zero_init": True}], {}, "experts with 'zero_init'"),
    (MIXTRAL | {"lora": {"r": 2}}, [EP], {}, "AutoEP with 'lora'"),
    (MIXTRAL, [EP, {"zero": 1, "dp": 1, "deepspeed": {"expert_parallel": {"enabled": False}}}], {}, "or none"),
    (MIXTRAL, [EP], {"deepspeed": {"expert_parallel": {"autoep_size": 1}}}, "autoep_size is 1"),
    (MIXTRAL, [EP], {"deepspeed": {"expert_parallel": {"route_scale": 2}}}, "which route_scale would change"),
    (TRANSFORMER, [PP | {"zero": 2}], {}, "not at ZeRO-2"),
    (TRANSFORMER, [PP | {"tp": 2}], {}, "'tp' and 'pp'"),
    (TRANSFORMER, [PP | {"pp": 6}], {}, "6 stages need as many layers, and the model has 5"),
    (TRANSFORMER, [PP], {"precision": "fp16"}, "not in fp16"),
    (TRANSFORMER, [PP], {"frontend": "accelerate"}, "pipelines only with 'frontend: deepspeed'"),
    (TRANSFORMER, [PP | {"zero": 0}], {"optimizer": MUON, "precision": "bf16"}, "only at ZeRO-1"),
    (TRANSFORMER | {"frozen": ["norm.*", "lm_head.*"]}, [PP], {}, r"stage 1 \(norm, lm_head\) is frozen"),
    (TRANSFORMER, [SP], {}, "Ulysses on 'type: hf'"),
    (LLAMA, [SP], {"frontend": "trainer"}, "Ulysses only with 'frontend: deepspeed'"),
]


def scenario_of(model, phases, **keys):
    (case,) = case_of({"model": model, "phases": phases, "optimizer": {"type": "adamw"}} | keys)
    return case.scenario


@pytest.mark.parametrize(("model", "phases", "keys", "words"), REFUSED, ids=[row[-1] for row in REFUSED])
def test_it_is_refused_by_name(model, phases, keys, words):
    with pytest.raises(ScenarioError, match=words):
        scenario_of(model, phases, **keys)


def test_a_raw_config_turns_autoep_on_and_gives_its_degree():
    phases = [{"zero": 1, "dp": 2}]
    assert not parallelism.uses_autoep(scenario_of(MIXTRAL, phases))
    assert parallelism.uses_autoep(scenario_of(MIXTRAL, phases, deepspeed=AUTOEP))
    sized = scenario_of(MIXTRAL, phases, deepspeed={"expert_parallel": {"enabled": True, "autoep_size": 2}})
    assert sized.phases[0].ep == 2


@pytest.mark.parametrize("stages", range(1, 8))
def test_the_stages_are_deepspeeds(stages):
    from deepspeed.runtime.utils import partition_uniform

    model = scenario_of({"type": "transformer", "layers": 4}, [PP]).model
    layers, edges = parallelism.layers_of(model), partition_uniform(7, stages)
    assert parallelism.stages_of(model, stages) == [layers[edges[n] : edges[n + 1]] for n in range(stages)]
