"""Reductions that an epilogue goes on using: their meaning, their gradients and their plans."""

import pytest
import torch
import torch.nn.functional as F
from harness import as_tuple, meta

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.frontend.call import check_call
from qgemm.frontend.ir.program import WHOLE, Columns
from qgemm.lowering.row_passes import RowPasses
from qgemm.reference import run_reference
from qgemm.runtime.rehearsal import Rehearsal
from qgemm.testing.reductions import normed


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    seed = torch.randn_like(theirs)
    both = ((y, torch.autograd.grad(y, inputs, seed)) for y in (ours, theirs))
    torch.testing.assert_close(*both)


def by_head(function, z, head_dim=4):
    return function(z.unflatten(-1, (-1, head_dim))).flatten(-2)


BUILT_INS = {
    "rms_norm": ({"eps": 0.1}, lambda z: F.rms_norm(z, (12,), eps=0.1)),
    "layer_norm": ({"head_dim": 4}, lambda z: by_head(lambda x: F.layer_norm(x, (4,)), z)),
    "softmax": ({"alpha": 1.0}, lambda z: z.softmax(-1)),
    "log_softmax": ({}, lambda z: z.log_softmax(-1)),
}


@pytest.mark.parametrize("name", BUILT_INS)
def test_built_ins(name):
    options, meaning = BUILT_INS[name]
    a, b, bias = inputs = leaves((2, 5, 3), (3, 12), (12,))
    ours = qgemm.matmul(Spec(epilogue=getattr(epilogues, name)), a=a, b=b, bias=bias, **options)
    assert_same_with_gradients(ours, meaning(a @ b + bias), inputs)


def test_residual_and_layer_norm():
    a, b, residual, weight, shift = inputs = leaves((5, 3), (3, 12), (5, 12), (12,), (12,))
    tensors = {"residual": residual, "norm_weight": weight, "norm_bias": shift}
    spec = Spec(epilogue=epilogues.layer_norm)
    z, y = qgemm.matmul(spec, tensors, a=a, b=b, keep_preactivation=True)
    theirs = a @ b + residual
    assert_same_with_gradients(z * y, theirs * F.layer_norm(theirs, (12,), weight, shift), inputs)


def test_a_norm_of_each_head_with_rotary_leaves_v_alone():
    a, b, weight = inputs = leaves((5, 3), (3, 12), (12,))
    cos, sin = torch.randn(2, 5, 2, dtype=torch.float64)
    tensors = {"cos": cos, "sin": sin, "head_dim": 4, "halves": True, "columns": 8}
    spec = Spec(epilogue=epilogues.rms_norm_rotary)
    ours, z = qgemm.matmul(spec, tensors, a=a, b=b, norm_weight=weight), a @ b
    heads = by_head(lambda x: F.rms_norm(x, (4,), eps=1e-6), z) * weight
    x, y = heads[:, :8].view(5, 2, 2, 2).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], 2).flatten(1)
    assert_same_with_gradients(ours, torch.cat([rotated, z[:, 8:]], 1), inputs)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "logsumexp"])
def test_a_result_may_meet_values_of_other_widths(name):
    @qgemm.epilogue
    def mixed(acc, gain: ql.PerRow):
        reduce, (even, odd) = getattr(ql, name), ql.split_pairs(acc)
        narrow = reduce(even * gain, 1, keepdim=True) + reduce(gain, 1, keepdim=True)
        wide = ql.split_pairs(acc * narrow + reduce(acc, block=3))[0]
        return wide + odd * narrow

    meaning = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    a, b, gain = inputs = leaves((5, 3), (3, 12), (5,))
    z, column = a @ b, gain[:, None]
    narrow = meaning(z[:, ::2] * column, 1, True) + meaning(column.expand(5, 12), 1, True)
    blocks = by_head(lambda x: meaning(x, -1, True).expand(x.shape), z, 3)
    theirs = (z * narrow + blocks)[:, ::2] + z[:, 1::2] * narrow
    ours = qgemm.matmul(Spec(epilogue=mixed), a=a, b=b, gain=gain)
    assert_same_with_gradients(ours, theirs, inputs)


@pytest.mark.parametrize(
    ("message", "function", "fields"),
    [
        ("only with axis=1", lambda x: x - ql.max(x, 0, keepdim=True), {}),
        ("or use axis=1, keepdim=True", lambda x: x - ql.max(x, 1), {}),
        ("block is 0", lambda x: ql.mean(x, block=0), {}),
        ("64 columns with block=48", lambda x: ql.mean(x, block=48), {}),
        ("symmetric=True", lambda x: x - ql.mean(x, 1, True), {"symmetric": True}),
    ],
)
def test_mistakes(message, function, fields):
    with pytest.raises(qgemm.SpecError, match=message):
        spec = Spec(epilogue=qgemm.epilogue(function), **fields)
        qgemm.matmul(spec, a=torch.ones(64, 8), b=torch.ones(8, 64))


@pytest.mark.parametrize("folds", [(), (32,), (WHOLE,), (64, 16), (WHOLE, 32)], ids=str)
@pytest.mark.parametrize("block", [8, 32, 64])
def test_a_block_has_one_name_in_all_segments(folds, block):
    columns, n = Columns(0, folds), 256
    names = {
        (columns.block_of(block, segment, offset), columns.column(segment, offset, n) // block)
        for segment in range(columns.segments)
        for offset in range(columns.per_segment(n))
    }
    assert len(names) == len(dict(names)) == n // block


def in_passes(spec, tensors):
    """Each launch that a GPU would make, through the reference."""
    call = check_call(spec, tensors)
    passes = RowPasses(call)

    def launch(number, own):
        later = number and check_call(passes.later[number - 1].spec, own)
        return run_reference(later or passes.first_call(call))

    return tuple(passes.run(tensors, launch))


GATHERED = {"offs": [2, 3], "a_index": [4, 0, 1, 1]}
MODES = [
    ({}, (2, 9, 4), (4, 256), {}),
    ({"varlen": "m", "gather": True}, (5, 4), (2, 4, 256), GATHERED),
    ({"varlen": "masked"}, (2, 9, 4), (2, 4, 256), {"counts": [0, 5]}),
    ({"varlen": "k", "out_layout": "col"}, (9, 4), (4, 256), {"offs": [1, 4]}),
]


@pytest.mark.parametrize("seed", range(24))
def test_passes_give_what_the_whole_epilogue_does(seed):
    fields, a, b, indices = MODES[seed % len(MODES)]
    spec = Spec(epilogue=normed, out_dtype=torch.float32, **fields)
    tensors = {name: torch.tensor(values) for name, values in indices.items()}
    tensors |= {"a": torch.randn(a).half(), "b": torch.randn(b).half(), "bias": torch.randn(256)}
    tensors |= {"tile": torch.randn(4 if spec.gather else 9, 256), "seed": seed}
    expected = as_tuple(qgemm.matmul(spec, tensors))
    torch.testing.assert_close(in_passes(spec, tensors), expected, equal_nan=True)


def test_passes_scatter_and_write_in_place():
    a, b, residual = torch.randn(3, 4), torch.randn(4, 8), torch.randn(3, 8)
    tensors = {"a": a, "b": b, "residual": residual, "keep_preactivation": True}
    z = a @ b + residual
    tensors |= {"out": (residual, torch.zeros(3, 8)), "out_index": torch.tensor([2, 0, 1])}
    results = in_passes(Spec(epilogue=epilogues.layer_norm, scatter=True), tensors)
    assert results[0] is residual
    torch.testing.assert_close(results, (z[[1, 2, 0]], F.layer_norm(z, (8,))[[1, 2, 0]]))


def layer(n, **more):
    return {"a": meta(512, 256), "b": meta(n, 256).mT, **more}


def plan_for(spec, tensors, **pins):
    """On a target with few tilings, which plans quickly."""
    return qgemm.plan(spec, tensors, "b200", **pins)


def test_a_tile_holds_narrow_rows_and_a_second_pass_wide_ones():
    spec = Spec(epilogue=epilogues.softmax)
    narrow, pinned = (plan_for(spec, layer(200), **pins) for pins in ({}, {"tile": (128, 64)}))
    assert narrow.tile[1] >= 200 and "a tile holds the row" in narrow.explain()
    assert "a second pass holds the row" in pinned.explain() and len(pinned.passes) == 1
    for plan in (narrow, pinned):
        assert qgemm.Plan.from_json(plan.to_json()) == plan
        x = torch.ones(3, 256, dtype=torch.bfloat16)  # a plan serves other widths too
        assert qgemm.matmul(spec, a=x, b=x.new_ones(512, 256).mT, plan=plan)[0, 0] == 1 / 512


def test_a_cluster_holds_rows_where_that_is_faster():
    spec, tall = Spec(epilogue=epilogues.rms_norm), {"a": meta(16384, 256)}
    many, few = (
        plan_for(spec, layer(512) | x) for x in (tall, {"a": meta(1, 8192), "b": meta(8192, 512)})
    )
    assert "a cluster holds the row" in many.explain() and many.span[1] >= 512
    assert few.passes and qgemm.plan(spec, layer(512) | tall, "rtx5090").passes
    assert plan_for(spec, layer(512), tile=(128, 256), cluster=(1, 2), split_k=2).passes
    assert plan_for(Spec(epilogue=spec.epilogue, batch_invariant=True), layer(512) | tall).passes


@pytest.mark.parametrize("head_dim", [1, 20, 320])
def test_passes_take_the_blocks_that_no_tile_holds(head_dim):
    spec, tensors = Spec(epilogue=epilogues.layer_norm), {"head_dim": head_dim}
    assert "a second pass holds the block" in plan_for(spec, layer(640) | tensors).explain()
    tensors |= {"a": torch.randn(2, 3, 4), "b": torch.randn(4, 640)}
    torch.testing.assert_close(in_passes(spec, tensors), (qgemm.matmul(spec, tensors),))


def test_a_stored_residual_stream_is_all_that_the_second_pass_reads():
    options = {"round_to": torch.bfloat16, "keep_preactivation": True}
    spec = Spec(epilogue=epilogues.layer_norm)
    tensors = layer(4096, residual=meta(512, 4096), **options)
    plan = plan_for(spec, tensors)
    assert [x.reduction for x in plan.config.desc.program.outputs] == [None, "mean", "variance"]
    (second,) = plan.passes
    assert not second.problem.copies and plan.predicted_us > plan.estimate.us
    calls = []
    Rehearsal(plan.target, lambda call, _: calls.append(call), print).product(
        check_call(spec, tensors), None
    )
    assert calls[1].program == second.problem.program


@pytest.mark.parametrize("invariant", [False, True])
def test_tiles_are_whole_blocks(invariant):
    spec = Spec(epilogue=epilogues.rms_norm, batch_invariant=invariant)
    assert plan_for(spec, layer(960, head_dim=96)).tile[1] % 96 == 0
    with pytest.raises(qgemm.PlanError, match="multiple of 96"):
        plan_for(spec, layer(960, head_dim=96), tile=(128, 128))


@qgemm.epilogue
def heads_then_rows(acc, residual: ql.Tile):
    return epilogues.layer_norm(epilogues.rms_norm(acc, residual=residual, head_dim=32))


@pytest.mark.parametrize(("target", "across"), [("h100", 8), ("b200", 2), ("rtx5090", 1)])
@pytest.mark.sampled(1)
def test_they_compile_without_spills(target, across):
    spec, tensors = Spec(epilogue=heads_then_rows), layer(64, residual=meta(512, 64))
    kernel = qgemm.compile(qgemm.plan(spec, tensors, target, tile=(128, 32), cluster=(1, across)))
    assert bool(kernel.passes) == (across == 1)
    assert across == 1 or "st.async" in kernel.ptx
    assert not any(each.resources.spill_bytes for each in (kernel, *kernel.passes))
