"""A script's habit, as a scenario's `setup`."""

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.utils import safe_get_full_optimizer_state


def after_each_step(phase, rank):
    step = DeepSpeedEngine.step

    def step_and_log(engine, *arguments, **keywords):
        step(engine, *arguments, **keywords)
        for name, parameter in engine.module.named_parameters():
            print(name, safe_get_full_optimizer_state(parameter, "exp_avg").norm())

    DeepSpeedEngine.step = step_and_log
