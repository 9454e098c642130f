"""A product with no tiles launches nothing, so the CPU can check what it writes."""

import pytest
import torch

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.frontend.call import check_call
from qgemm.runtime.empty import EmptyProduct
from qgemm.testing.template import ProductTemplate, Sizes, meta_tensors


@qgemm.epilogue
def reduced(acc):
    return acc, ql.max(acc, axis=1), ql.logsumexp(acc, axis=0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


WILD = ints(7, -1, 0, 99, 3)
CASES = {
    "no columns": ({}, (2, 5, 8), (8, 0), {}),
    "masked": ({"varlen": "masked"}, (2, 5, 8), (2, 8, 0), {"counts": ints(0, 3)}),
    "unowned rows": ({"varlen": "m"}, (5, 8), (2, 8, 0), {"cu_seqlens": ints(1, 1, 4)}),
    "no groups": ({"varlen": "m"}, (5, 8), (0, 8, 4), {"offs": ints()}),
    "scatter": ({"scatter": True}, (2, 5, 8), (8, 0), {"out_index": WILD}),
    "ragged scatter": (
        {"varlen": "m", "scatter": True},
        (5, 8),
        (1, 8, 0),
        {"offs": ints(4), "out_index": WILD},
    ),
    "scatter of no rows": ({"scatter": True}, (0, 8), (8, 4), {"out_index": ints()}),
}


@pytest.mark.parametrize("name", CASES)
def test_only_owned_rows_get_a_reduction_of_nothing(name):
    fields, a, b, indices = CASES[name]
    spec = Spec(**fields, epilogue=reduced)
    tensors = {"a": torch.ones(a), "b": torch.ones(b), **indices}
    unmoved = {key: value for key, value in tensors.items() if key != "out_index"}
    shapes = [
        list(x.shape) for x in qgemm.reference(Spec(**vars(spec) | {"scatter": False}), unmoved)
    ]
    if spec.scatter:
        shapes[0][-2] = shapes[1][-1] = 9
    for given in (True,) if spec.scatter else (True, False):
        actual, expected = (tuple(torch.full(shape, 5.0) for shape in shapes) for _ in range(2))
        expected = qgemm.reference(spec, tensors | {"out": expected if given else None})
        call = check_call(spec, tensors | {"out": actual if given else None})
        EmptyProduct(call).fill(actual, tensors)
        assert all(map(torch.equal, actual, expected))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fields", [{}, {"varlen": "m"}, {"varlen": "k"}, {"varlen": "masked"}])
@pytest.mark.parametrize("sizes", [(0, 64, 64), (64, 0, 64), (64, 64, 0)], ids=str)
def test_its_predicted_time_is_a_number(fields, sizes):
    template = ProductTemplate.of(**fields)
    plan = qgemm.plan(template.spec, meta_tensors(template, Sizes(*sizes, groups=2)))
    assert 0 <= plan.predicted_us < 100
