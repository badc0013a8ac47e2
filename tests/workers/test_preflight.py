"""The mistakes that only torch can show are found before any rank starts, and have a line too."""

import pytest

from harness.errors import ScenarioError
from harness.scenario.cases import load_cases

OWN = """
import torch

class Net(torch.nn.Module):
    def __init__(self, reduce=torch.mean):
        super().__init__()
        self.head, self.reduce = torch.nn.Linear(3, 2), reduce

    def forward(self, inputs):
        return self.reduce(self.head(inputs))

class Wrapping(torch.optim.Optimizer):
    def __init__(self, params):
        self.inner = torch.optim.Adam(params)
        super().__init__(self.inner.param_groups, {})
        self.step, self.state_dict = self.inner.step, self.inner.state_dict

def vast(): return torch.nn.Linear(10**6, 10**7, device="meta")
def build(): return Net()
def no_loss(): return Net(torch.abs)
def no_module(): return 3
def batch(step, size): return (torch.randn(size, 3),)
def short_batch(step, size): return (torch.randn(1, 3),)
"""
GOOD = """\
optimizer: {type: adamw}
phases: {zero: 1, dp: 2}
model:
  type: custom
  build: own:build
  batch: own:batch
"""
LLAMA = """\
optimizer: {type: adamw}
phases: {zero: 1, dp: 2}
model:
  type: hf
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2}
"""
# The text, the line of the mistake, and its cause.
CUSTOM = {
    "no-such-module": (GOOD.replace("own:build", "owen:build"), 5, "No module named 'owen'"),
    "no-such-function": (GOOD.replace("own:batch", "own:batches"), 6, "has no attribute 'batches'"),
    "not-a-module": (GOOD.replace(":build", ":no_module"), 5, "not a torch.nn.Module"),
    "wrong-rows": (GOOD.replace(":batch", ":short_batch"), 6, "24 rows"),
    "not-a-loss": (GOOD.replace(":build", ":no_loss"), 3, "must return the mean loss"),
    "glob": (GOOD + "  frozen: head.wieght\n", 7, "did you mean 'head.weight'?"),
    "beta": (GOOD.replace("adamw", "adamw, betas: [1.5, 0.9]"), 1, "Invalid beta"),
    "own-optimizer": (GOOD.replace("adamw", "'own:Lion'"), 1, "has no attribute 'Lion'"),
    "wrapped-state": (GOOD.replace("adamw", "'own:Wrapping'"), 1, "keeps its state 'exp_avg' outside its `state`"),
    "vast-model": (GOOD.replace(":build", ":vast"), 3, "with 10,000,000,000,000 parameters"),
    "vast-batch": (GOOD + "batch: 2000000000\n", 7, "2,000,000,000 rows and 2 ranks this needs at least"),
    "schedule": (GOOD + "scheduler: {type: OneCycleLR, max_lr: 0.1}\n", 7, "total_steps"),
    "setup": (GOOD + "setup: own:plant\n", 7, "has no attribute 'plant'"),
}
HF = {
    "no-type": (LLAMA.replace("model_type: llama, ", ""), 5, "needs a 'model_type'"),
    "unknown-type": (LLAMA.replace("llama", "lama"), 5, "lama"),
    "vast-model": (LLAMA.replace("layers: 1,", "layers: 1, vocab_size: 1000000000000,"), 3, "GB of memory, and this"),
    "heads": (LLAMA.replace("dp: 2", "dp: 1, tp: 4"), 2, "2 heads cannot be divided among 4 TP ranks"),
    "glob": (LLAMA + "  frozen: model.embed.*\n", 6, "did you mean 'model.embed_tokens.weight'?"),
}


@pytest.mark.parametrize(("good", "mistakes"), [(GOOD, CUSTOM), (LLAMA, HF)], ids=["custom", "hf"])
def test_each_mistake_has_its_file_line_and_cause(session, tmp_path, good, mistakes):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "good.yaml").write_text(good)
    for name, (text, _, _) in mistakes.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(ScenarioError) as raised:
        session.prepare(load_cases([tmp_path]))
    errors = dict(line.split(": ", 1) for line in str(raised.value).splitlines())
    assert set(errors) == {f"{tmp_path / name}.yaml:{line}" for name, (_, line, _) in mistakes.items()}
    for name, (_, line, cause) in mistakes.items():
        assert cause in errors[f"{tmp_path / name}.yaml:{line}"]
