"""The check that every interpreted kernel in these tests runs under."""

import pytest
import torch

from tests.support.setups import needs_interpreter

pytestmark = needs_interpreter
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def copy(source, target, count):
    places = tl.arange(0, 8)
    tl.store(target + places, tl.load(source + places, places < count), places < count)


@pytest.mark.parametrize("sizes", [(5, 6), (6, 5)], ids=["load", "store"])
def test_one_element_too_many_is_caught(sizes):
    source, target = torch.ones(sizes[0]), torch.zeros(sizes[1])
    copy[(1,)](source, target, 5)
    assert target.sum() == 5
    with pytest.raises(triton.runtime.errors.InterpreterError, match="out of bounds"):
        copy[(1,)](source, target, 6)
