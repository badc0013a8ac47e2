"""A tensor subclass is compared, and rebuilt for the reference, with what torch would save of it."""

import pytest
import torch

from harness.state.forms import form_of
from harness.state.values import parts_of


class InDict(torch.Tensor):
    pass


class InSlots(torch.Tensor):
    __slots__ = ("scale",)


class WithCache(torch.Tensor):
    def __getstate__(self):
        return {"scale": self.scale}


def scaled(kind, scale):
    tensor = torch.ones(3).as_subclass(kind)
    tensor.scale = scale
    return tensor


def attributes_in(tensor):
    return dict(parts_of("total", tensor))["total.attributes"]


@pytest.mark.parametrize("kind", [InDict, InSlots, WithCache])
def test_an_attribute_is_a_part_and_comes_back_from_the_form(kind):
    tensor = scaled(kind, 0.5)
    assert attributes_in(tensor) == attributes_in(scaled(kind, 0.5)) != attributes_in(scaled(kind, 0.25))
    filled = form_of("total", tensor, dict(parts_of("total", tensor))).filled({"total": torch.zeros(3)}.get)
    assert (type(filled), filled.scale, filled.tolist()) == (kind, 0.5, [0, 0, 0])


def test_an_attribute_that_the_class_does_not_save_is_no_part():
    tensor = scaled(WithCache, 0.5)
    tensor.cache = 7
    assert attributes_in(tensor) == {"scale": 0.5}
