"""Real compilation, with no GPU."""

import pytest
import torch
from harness import meta, rand
from random_epilogues import random_case
from scaled import scaled_product

import qgemm
from qgemm import Spec, epilogues
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.frontend.ir.ops import OPS

SIZE = 4096
DENSE = {"a": meta(SIZE, SIZE), "b": meta(SIZE, SIZE).mT}
TRANSPOSED = {
    "a": meta(SIZE, SIZE, dtype=torch.float16).mT,
    "b": meta(SIZE, SIZE, dtype=torch.float16),
}
INDEX, GROUPS = meta(SIZE, dtype=torch.int32), meta(8, dtype=torch.int64)
EXPERTS = DENSE | {"b": meta(8, SIZE, SIZE).mT, "offs": GROUPS}
LINEAR = DENSE | {"c": meta(SIZE, SIZE), "bias": meta(SIZE), "alpha": 2.0, "beta": meta(1)}
ROTARY = DENSE | {"cos": meta(SIZE, 64), "sin": meta(SIZE, 64), "head_dim": 128, "halves": True}
KEEP = {"keep_preactivation": True}
WIDE = {"tile": (192, 192), "cluster": (2, 2)}

TMA_STORE = "cp.async.bulk.tensor.2d.global.shared::cta"
CASES = {
    "default": (Spec(), DENSE, {}, ["stmatrix", TMA_STORE, "setmaxnreg", "griddepcontrol.wait"]),
    "multicast": (Spec(), DENSE, {"tile": (256, 208), "cluster": (2, 1)}, ["multicast::cluster"]),
    "pingpong": (
        Spec(),
        DENSE,
        {"tile": (128, 208), "schedule": "pingpong"},
        ["m64n208k16", "bar.arrive"],
    ),
    "three warpgroups": (Spec(), DENSE, WIDE | {"schedule": "cooperative"}, ["m64n192k16"]),
    "three swapped": (Spec(), DENSE, WIDE | {"swap_ab": True, "split_k": 1}, ["m64n168k16"]),
    "dynamic": (Spec(), DENSE, {"scheduler": "dynamic"}, ["atom."]),
    "one tile": (Spec(), DENSE, {"scheduler": "one_tile", "tile": (64, 16)}, ["m64n16k16"]),
    "transposed": (Spec(out_layout="col"), TRANSPOSED, {}, ["f32.f16.f16", ".x4.trans"]),
    "fp32": (Spec(out_dtype=torch.float32), LINEAR, {}, [TMA_STORE]),
    "linear": (Spec(), LINEAR, {}, ["stmatrix"]),
    "odd width": (Spec(), DENSE | {"b": meta(50257, SIZE).mT}, {}, ["st.global.u16"]),
    "swiglu": (Spec(epilogue=epilogues.swiglu), DENSE, {}, ["stmatrix", TMA_STORE]),
    "halves": (Spec(epilogue=epilogues.geglu), DENSE | KEEP | {"halves": True}, {}, [TMA_STORE]),
    "backward": (
        Spec(epilogue=epilogues.swiglu_backward),
        DENSE | {"preactivation": meta(SIZE, 2 * SIZE)},
        {},
        [],
    ),
    "rotary": (Spec(epilogue=epilogues.rotary), ROTARY, {}, [TMA_STORE]),
    "cross-entropy": (
        Spec(epilogue=epilogues.cross_entropy),
        DENSE | {"target": INDEX},
        {},
        ["qgemm_finalize"],
    ),
    "symmetric": (Spec(symmetric=True), LINEAR, {}, [".x4.trans"]),
    "ragged m": (Spec(varlen="m"), EXPERTS, {}, ["tensor.4d"]),
    "gather m": (
        Spec(varlen="m", gather=True, epilogue=epilogues.swiglu),
        EXPERTS | KEEP | {"a_index": INDEX},
        {},
        ["cp.async.cg"],
    ),
    "gather k": (
        Spec(varlen="k", gather=True),
        TRANSPOSED | {"offs": GROUPS, "a_index": INDEX},
        {},
        ["cp.async.cg"],
    ),
    "masked": (
        Spec(varlen="masked"),
        {"a": meta(8, 256, SIZE), "b": EXPERTS["b"], "counts": GROUPS},
        {},
        ["tensor.5d"],
    ),
    "scatter": (
        Spec(scatter=True),
        DENSE | {"out_index": INDEX, "out": meta(9, SIZE)},
        {},
        ["st.global.v4"],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(6)
def test_kernels_match_their_plans(name):
    spec, tensors, pins, instructions = CASES[name]
    plan = qgemm.plan(spec, tensors, **pins)
    kernel = qgemm.compile(plan)
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", *instructions):
        assert instruction in kernel.ptx
    assert kernel.resources == (plan.config.launch_registers, 0, plan.smem_bytes)


@pytest.mark.parametrize(
    ("formats", "mode", "instruction"),
    [
        ("fp8 tensor", "dense", "f32.e4m3.e5m2"),
        ("fp8 blocks", "gather m", "cp.async.ca"),
        ("int8 channel", "masked", "s32.s8.s8"),
        ("tf32", "k", "f32.tf32.tf32"),
        ("mxfp6", "batched", "f32.bf16.bf16"),
        ("fp16 by nvfp4", "m", "f32.f16.f16"),
    ],
)
@pytest.mark.sampled(2)
def test_scaled_kernels_match_their_plans(formats, mode, instruction):
    fields, tensors, *_ = scaled_product(formats, mode)
    plan = qgemm.plan(Spec(**fields), tensors)
    kernel = qgemm.compile(plan)
    assert instruction in kernel.ptx
    assert kernel.resources == (plan.config.launch_registers, 0, plan.smem_bytes)


@pytest.mark.parametrize("seed", range(100, 110))
@pytest.mark.sampled(2)
def test_random_epilogues_compile(seed):
    tensors = {"a": rand(40, 64), "b": rand(64, 352)}
    epilogue, arguments, _ = random_case(seed, tensors["a"].double() @ tensors["b"].double())
    plan = qgemm.plan(Spec(epilogue=epilogue), tensors | arguments)
    assert qgemm.compile(plan).resources == (plan.config.launch_registers, 0, plan.smem_bytes)


def test_every_operation_has_device_code():
    assert OPERATIONS.keys() == OPS.keys()


def test_a_kernel_on_cpu_tensors_runs_the_reference_of_its_own_spec():
    one = torch.ones(8, 8, dtype=torch.bfloat16)
    tensors = {"a": one, "b": one, "keep_preactivation": True}
    stored = qgemm.plan(Spec(epilogue=epilogues.reglu), tensors).to_json()
    kernel = qgemm.compile(qgemm.Plan.from_json(stored))
    assert [t.unique().item() for t in kernel(tensors)] == [8, 64]
    with pytest.raises(qgemm.SpecError, match="made for keep_preactivation = True"):
        kernel(tensors | {"keep_preactivation": False})


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("tile", [(256, 128), (128, 256), (192, 128)], ids=str)
@pytest.mark.sampled(2)
def test_a_promoting_loop_reads_no_special_register(tile, split_k):
    fields, tensors, *_ = scaled_product("fp8 blocks", "dense")
    plan = qgemm.plan(Spec(**fields), tensors, "h100", tile=tile, cluster=(1, 2), split_k=split_k)
    sass = qgemm.compile(plan).sass
    wait = sass.rindex("SYNCS.PHASECHK", 0, sass.index("QGMMA"))
    loop = sass[sass.rindex("BRA", 0, wait) : sass.rindex("QGMMA")]
    assert "FFMA" in sass and " S2R " not in loop and " S2UR " not in loop
