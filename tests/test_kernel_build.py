"""Kernels' names, their ragged tensor maps, and the size of a long epilogue's code."""

import re
from unittest.mock import Mock

import pytest
import torch
from harness import check, meta, operands

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.backends.common import tma
from qgemm.backends.common.tma import ragged_dimensions
from qgemm.frontend.storage import Storage
from qgemm.runtime.cache import binary_for
from qgemm.runtime.compiler import PassRecipe, compile_recipe

SQUARE = {"a": meta(4096, 4096), "b": meta(4096, 4096).mT}


def entries(ptx):
    return re.findall(r"\.entry (\w+)_\d+\(", ptx)


@pytest.mark.parametrize(("target", "arch"), [("h100", "sm90"), ("b200", "sm100")])
def test_a_kernel_is_named_for_its_architecture_epilogue_and_tile(target, arch):
    plan = qgemm.plan(Spec(epilogue=epilogues.swiglu), SQUARE, target, tile=(128, 64))
    assert entries(qgemm.compile(plan).ptx) == [f"qgemm_{arch}_swiglu_128x64"]
    assert qgemm.Plan.from_json(plan.to_json()).config == plan.config


def test_any_name_of_an_epilogue_makes_a_symbol():
    def odd(acc):
        return ql.sum(acc, axis=1)

    odd.__name__ = '<größe"; x>'
    plan = qgemm.plan(Spec(epilogue=qgemm.epilogue(odd)), SQUARE, tile=(64, 16))
    assert sorted(entries(qgemm.compile(plan).ptx)) == [
        "qgemm_finalize_sum",
        "qgemm_sm90_gr_e_x_64x16",
    ]


def test_a_pass_is_named_for_its_function():
    dtypes = {"y": "bfloat16", "positions": "int32", "out": "bfloat16"}
    storages = tuple(Storage(name, dtype) for name, dtype in dtypes.items())
    ptx = binary_for(PassRecipe("sm90", "sm_90a", "combine", storages, 2)).ptx
    assert entries(ptx.decode()) == ["qgemm_combine"]


@pytest.mark.parametrize("bits", [4, 8, 16, 32, 64])
@pytest.mark.parametrize(("lines", "stride"), [(1, 32), (77, 4096), (2**30, 64)])
def test_a_ragged_tensor_map_spans_exactly_its_tensor(lines, stride, bits):
    dimensions = ragged_dimensions(lines, stride, bits)
    last_line = sum((extent - 1) * step for extent, step in dimensions) * bits // 8 % 2**64
    assert last_line == (lines - 1) * stride * bits // 8
    assert all(extent < 2**31 - 1 for extent, _ in dimensions)


def test_no_tensor_map_of_a_ragged_kernel_is_unbounded(monkeypatch):
    bounded = Mock(wraps=ragged_dimensions)
    monkeypatch.setattr(tma, "ragged_dimensions", bounded)
    tensors = {"a": meta(64, 64), "b": meta(2, 64, 64).mT, "offs": meta(2, dtype=torch.int32)}
    config = qgemm.plan(Spec(varlen="m"), tensors, "b200", tile=(128, 32)).config
    compile_recipe(config)
    assert bounded.call_count == sum(x.ragged for x in tma.tensor_map_configs(config)) > 0


def chain_of(length):
    @qgemm.epilogue
    def chain(acc):
        x, count = acc, ql.column_index() - 50
        for _ in range(length // 5):
            x = x * 0.5 + acc
            count = ql.where(count > 0, count, -count)
        return x + count

    return Spec(epilogue=chain)


@pytest.mark.parametrize("length", [200, 1000, 2000, 8000])
def test_a_long_epilogue_gets_a_tile_that_keeps_its_code_short(length):
    plan = qgemm.plan(chain_of(length), SQUARE)
    elements_of_a_thread = plan.config.strips * plan.tile[1] // 2
    assert elements_of_a_thread * length <= max(2**14, 8 * length)


@pytest.mark.gpu
def test_a_long_epilogue_gives_the_reference():
    check(chain_of(700), operands(200, 136, 128))
