"""A phase runs the engine and the precision that it names. On a CPU the front ends would run DDP, and say nothing."""

import json
import shutil

import pytest
import what_runs
from verdict_asserts import assert_passes

# The phase, its mesh, and the share of a weight that each rank holds.
ENGINES = {
    "fsdp2": ({"engine": "fsdp2", "dp": 2}, [2], 0.5),
    "hsdp": ({"engine": "fsdp2", "dp": 4, "replicas": 2}, [2, 2], 0.5),
    "ddp": ({"engine": "ddp", "dp": 2}, None, 1.0),
}


def run_with(run_scenario, folder, setup, phase, **keys):
    shutil.copy(what_runs.__file__, folder / "own_setups.py")
    model, optimizer = {"type": "transformer", "layers": 1, "vocab": 32}, {"type": "adamw"}
    phases = [phase | {"steps": 1}]
    return run_scenario(folder, setup=f"own_setups:{setup}", model=model, optimizer=optimizer, phases=phases, **keys)


def cases():
    for frontend in ("deepspeed", "accelerate", "trainer"):
        for engine in ENGINES:
            is_quick = (frontend, engine) == ("trainer", "fsdp2")
            yield pytest.param(frontend, engine, "bf16", marks=() if is_quick else pytest.mark.nightly)
        yield pytest.param(frontend, "fsdp2", "fp32", marks=pytest.mark.nightly)


@pytest.mark.parametrize(("frontend", "engine", "precision"), list(cases()))
def test_each_rank_trains_as_its_phase_says(run_scenario, tmp_path, frontend, engine, precision):
    phase, mesh, share = ENGINES[engine]
    assert_passes(run_with(run_scenario, tmp_path, "looks", phase, frontend=frontend, precision=precision))
    products = ["torch.bfloat16" if precision == "bf16" else "torch.float32"]
    due = {"mesh": mesh, "share": share, "has_ddp": engine == "ddp", "weights": "torch.float32", "products": products}
    assert [json.loads(file.read_text()) for file in tmp_path.glob("rank*.json")] == [due] * phase["dp"]


@pytest.mark.parametrize("frontend", ["accelerate", pytest.param("trainer", marks=pytest.mark.nightly)])
def test_a_front_end_that_runs_ddp_in_place_of_fsdp2_proves_nothing(run_scenario, tmp_path, frontend):
    result = run_with(run_scenario, tmp_path, "leaves_accelerate_as_it_is", ENGINES["fsdp2"][0], frontend=frontend)
    assert (result.verdict, result.crash.blame) == ("error", "harness")
    assert "DDP DP2 runs, and the scenario says FSDP2 DP2" in result.crash.message
