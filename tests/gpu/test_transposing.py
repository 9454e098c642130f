"""The pass that transposes a product's copies."""

from dataclasses import replace

import pytest
import torch
from harness import DEVICE, check, check_allocated, operands, rand, run
from strided import TRANSPOSED_SOURCES

from qgemm import Spec
from qgemm.frontend.storage import Copy
from qgemm.runtime.transpose import Copier

pytestmark = pytest.mark.gpu


def random_bits(dtype):
    return lambda *shape: torch.randint(-(2**31), 2**31, shape, device=DEVICE).to(dtype)


@pytest.mark.runtime
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_every_source_is_copied_bit_for_bit(dtype):
    for name, source in TRANSPOSED_SOURCES.items():
        x = source(random_bits(dtype))
        *batch, k, n = x.shape
        for more in (0, 70):
            copy = Copy("b", name, "col", (*batch, k + more, n), 0)
            assert torch.equal(Copier(copy, x.device.index)(x), copy.make(x)), name
            copy = replace(copy, order="row", shape=(*batch, n, k + more))
            assert torch.equal(Copier(copy, x.device.index)(x.mT), copy.make(x.mT)), name


@pytest.mark.runtime
def test_offsets_pass_32_bits():
    x = torch.empty(40, 2**27, dtype=torch.uint8, device=DEVICE)[:, :160]
    x.copy_(random_bits(torch.uint8)(40, 160))
    assert torch.equal(Copier(Copy("b", "", "col", (40, 160), 0), x.device.index)(x), x)


@pytest.mark.parametrize("sizes", [(200, 264, 328), (77, 131, 93)])
def test_products_take_both_operands_through_it(sizes):
    m, n, k = sizes
    a, b = (torch.randint(-9, 9, s, device=DEVICE, dtype=torch.int8) for s in ((k, m), (k, n)))
    check_allocated(Spec(), {"a": a.T, "b": b})
    check_allocated(Spec(), {"a": a.T.float(), "b": b.float()})


def test_a_column_major_output_is_copied_back():
    tensors = operands(72, 80, 64, (2, 3), (2, 3))
    c = rand(3, 2, 72, 80, order="col").transpose(0, 1)
    (expected,) = check(Spec(), tensors | {"c": c})
    assert torch.equal(run(Spec(), tensors | {"c": c, "out": c}), expected)
