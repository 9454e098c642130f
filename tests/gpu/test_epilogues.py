import pytest
import torch
from harness import DEVICE, assert_close, check, check_allocated, ints, operands, rand, run
from random_epilogues import random_case

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

GATED = ["swiglu", "geglu", "reglu", "clamped_swiglu"]
PLAIN = ["relu", "squared_relu", "gelu", "gelu_tanh", "silu"]


@pytest.mark.parametrize("seed", range(48))
def test_random_epilogues(seed):
    m, n = [(203, 352), (328, 640), (77, 96)][seed % 3]
    tensors = operands(m, n, 72, b_order=["col", "row"][seed // 3 % 2])
    epilogue, arguments, expected = random_case(seed, tensors["a"].double() @ tensors["b"].double())
    spec = Spec(epilogue=epilogue, out_layout=["row", "row", "row", "col"][seed % 4])
    pins = {"schedule": ["cooperative", "pingpong"][seed // 2 % 2], "max_sms": 2}
    for actual, wanted in zip(check(spec, tensors | arguments, **pins), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", PLAIN)
def test_activations(name):
    tensors = operands(200, 264, 72)
    forward = tensors | {"bias": rand(264), "keep_preactivation": True}
    z, _ = check(Spec(epilogue=getattr(epilogues, name), out_dtype=torch.float32), forward)
    check(Spec(epilogue=getattr(epilogues, f"{name}_backward")), tensors | {"preactivation": z})


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("name", GATED)
def test_gates(name, halves):
    forward = operands(300, 640, 72) | {"bias": rand(640, scale=4), "halves": halves}
    z, _ = check(Spec(epilogue=getattr(epilogues, name)), forward | {"keep_preactivation": True})
    backward = operands(300, 320, 72) | {"preactivation": z, "halves": halves}
    check(Spec(epilogue=getattr(epilogues, f"{name}_backward")), backward, max_sms=2)


@pytest.mark.parametrize("b_order", ["col", "row"])
@pytest.mark.parametrize("n", [2 * 37, 2 * 200, 2 * 384])
def test_halves_of_any_width(n, b_order):
    tensors = operands(300, n, 72, b_order=b_order) | {"halves": True, "keep_preactivation": True}
    check(Spec(epilogue=epilogues.swiglu), tensors, tile=(128, 192), cluster=(2, 1))


@pytest.mark.parametrize(("head_dim", "halves"), [(64, False), (128, True), (80, True)])
def test_rotary(head_dim, halves):
    angles = rand(50, head_dim // 2, dtype=torch.float32)
    tensors = operands(300, 5 * head_dim, 72) | {"cos": angles.cos(), "sin": angles.sin()}
    tensors |= {"positions": torch.randint(50, (300,), device=DEVICE)}
    check(Spec(epilogue=epilogues.rotary), tensors | {"head_dim": head_dim, "halves": halves})


# Matrices four times as wide as the accumulator outgrow sm120's shared memory.
@pytest.mark.parametrize("wider", [2, pytest.param(4, marks=pytest.mark.own_backend)])
def test_nested_splits_and_joins(wider):
    @qgemm.epilogue
    def nested(acc, wide: ql.Tile):
        first, second = ql.split_halves(acc)
        x, y = ql.split_halves(first * second, block=32)
        even, odd = ql.split_pairs(x - y)
        doubled = ql.join_pairs(acc, -acc)
        joined = doubled if wider == 2 else ql.join_pairs(doubled, doubled + 1)
        return ql.join_pairs(odd, even) + x, joined + wide

    check(Spec(epilogue=nested), operands(200, 384, 72) | {"wide": rand(200, 384 * wider)})


def test_cross_entropy_is_exact_about_padding_and_repeats_its_bits():
    target = torch.randint(5001, (300,), device=DEVICE).index_fill(0, ints([5], torch.int64), -100)
    tensors = operands(300, 5001, 72) | {"target": target, "bias": rand(5001) - 60}
    first, again = (check(Spec(epilogue=epilogues.cross_entropy), tensors) for _ in range(2))
    assert all(map(torch.equal, first, again))


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_batches_and_infinities(axis):
    @qgemm.epilogue
    def reduce(acc):
        masked = ql.where((ql.row_index() == 3) | (ql.column_index() == 5), -torch.inf, acc)
        return ql.sum(ql.exp(acc), axis), ql.max(masked - 9, axis), ql.logsumexp(masked, axis)

    for m, n in [(1203, 333), (0, 24), (24, 0)]:
        check_allocated(Spec(epilogue=reduce), operands(m, n, 72, (2, 1), (3,)), tile=(128, 128))


@pytest.mark.parametrize("layout", ["row", "col"])
def test_integers_and_booleans(layout):
    @qgemm.epilogue
    def integral(acc, big: ql.PerRow, small: ql.Tile, mask: ql.Tile, shift: ql.Scalar):
        column = ql.column_index()
        wide = (big * column - shift) // 7 + (column << 33) % 1001 + (big >> 3 ^ small)
        even, odd = ql.split_pairs(ql.where(acc * 0 == 0, wide, 0))
        return (
            wide.to(torch.int64),
            (ql.maximum(even, odd) % (ql.group_index() - 1)).to(torch.int32),
            (small + 100).to(torch.int8),
            (mask & (abs(small) != 3)).to(torch.bool),
            ql.where(mask, small * 2.5 // 2 + small % -1.5, 0).to(torch.int16),
        )

    tensors = operands(144, 160, 64, (3,), ()) | {"shift": 2**40}
    tensors["big"] = torch.randint(-(2**45), 2**45, (144,), device=DEVICE)
    tensors["small"] = torch.randint(-128, 128, (144, 160), device=DEVICE, dtype=torch.int8)
    tensors["mask"] = rand(3, 144, 160) > 0
    check(Spec(epilogue=integral, out_layout=layout), tensors)


def test_tables_read_zero_out_of_range_and_casts_round():
    @qgemm.epilogue
    def look_up(acc, cube: ql.Table, line: ql.Table, x: ql.Tile):
        row, column = ql.row_index(), ql.column_index()
        rounded = x.to(torch.bfloat16) - x.to(torch.float16)
        return acc + cube[row % 5 - 1, row // 9, column] + line[column - 3], rounded

    tensors = operands(100, 72, 64) | {"cube": rand(3, 9, 60, order="col"), "line": rand(50)}
    tensors["x"] = rand(100, 72, dtype=torch.float32)
    check(Spec(epilogue=look_up, out_dtype=torch.float32), tensors)


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "one_tile"])
@pytest.mark.parametrize(
    ("tile", "cluster"),
    [((128, 256), (2, 1)), ((128, 128), (1, 1)), ((128, 128), (1, 2)), ((192, 192), (2, 1))],
    ids=str,
)
def test_symmetric(tile, cluster, scheduler):
    for m in (1160, 8):
        a, c = rand(2, m, 72, scale=0.3), rand(2, m, m)
        tensors = {"a": a, "b": a.mT, "c": c + c.mT, "alpha": 0.5, "beta": -2.0}
        pins = {"tile": tile, "cluster": cluster, "scheduler": scheduler, "swizzle": 3}
        (result,) = check(Spec(symmetric=True), tensors, **pins)
        assert torch.equal(result, result.mT)


@pytest.mark.parametrize(
    ("m", "dtype", "layout"),
    [(517, torch.bfloat16, "row"), (520, torch.float32, "row"), (520, torch.bfloat16, "col")],
)
def test_symmetric_mirrors_the_lower_triangle_after_the_epilogue(m, dtype, layout):
    spec = Spec(symmetric=True, epilogue=epilogues.gelu, out_dtype=dtype, out_layout=layout)
    tensors = operands(m, m, 72) | {"bias": rand(m), "keep_preactivation": True}
    assert all(torch.equal(result, result.mT) for result in check(spec, tensors))


def test_symmetric_in_place():
    a, c = rand(776, 72), rand(776, 776)
    c = c + c.mT
    expected = a.double() @ a.double().mT + c
    assert_close(run(Spec(symmetric=True), {"a": a, "b": a.mT, "c": c, "out": c}), expected)


def test_invariant_row_reductions():
    spec = Spec(epilogue=epilogues.cross_entropy, batch_invariant=True)
    tensors = operands(4096, 3000, 200) | {"target": torch.randint(3000, (4096,), device=DEVICE)}
    whole = run(spec, tensors)
    alone = run(spec, tensors | {name: tensors[name][-1:] for name in ("a", "target")})
    assert DEVICE == "cpu" or all(torch.equal(x, y[-1:]) for x, y in zip(alone, whole, strict=True))
