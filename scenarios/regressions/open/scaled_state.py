"""An optimizer that keeps a part of its state in a tensor's attribute. For state-attributes.yaml."""

import torch


class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def new_empty(self, *arguments, **keywords):  # which deepcopy asks for
        return super().new_empty(*arguments, **keywords).as_subclass(Scaled)


class ScaledSum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                total = self.state[weight].setdefault("total", torch.zeros_like(weight).as_subclass(Scaled))
                total.add_(weight.grad)
                total.scale = getattr(total, "scale", 1.0) / 2
                weight.sub_(total, alpha=group["lr"] * total.scale)
