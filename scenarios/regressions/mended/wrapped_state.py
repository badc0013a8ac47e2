"""An optimizer whose state is a tensor subclass, as torchao's 8-bit ones are. For wrapped-tensors.yaml."""

import torch


class Halved(torch.Tensor):
    """Looks like an fp32 tensor, and keeps its content in a bf16 one."""

    @staticmethod
    def __new__(cls, content):
        return torch.Tensor._make_wrapper_subclass(cls, content.shape, dtype=torch.float32, device=content.device)

    def __init__(self, content):
        self.content = content

    def __tensor_flatten__(self):
        return ["content"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return cls(function(arguments[0].content, *arguments[1:], **keywords or {}))


class HalvedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                momentum = weight.grad + 0.9 * state["momentum"].content if state else weight.grad
                state["momentum"] = Halved(momentum.bfloat16())
                weight.sub_(momentum, alpha=group["lr"])
