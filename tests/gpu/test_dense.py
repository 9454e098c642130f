import itertools

import pytest
import torch
from harness import DEVICE, Guarded, assert_close, check, check_allocated, ints, operands, rand, run

from qgemm import Spec
from qgemm.epilogues import cross_entropy

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

SHAPES = [("cooperative", (128, 256)), ("pingpong", (128, 128))]
CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2)]


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "one_tile"])
@pytest.mark.parametrize("cluster", CLUSTERS, ids=str)
@pytest.mark.parametrize(("schedule", "tile"), SHAPES, ids=str)
@pytest.mark.other_pins(accepted=False)
def test_every_schedule_cluster_and_scheduler(schedule, tile, cluster, scheduler):
    pins = {"schedule": schedule, "tile": tile, "cluster": cluster, "scheduler": scheduler}
    for m, n, k in [(1100, 1304, 456), (1, 8, 8), (2700, 4104, 72)]:
        check(Spec(), operands(m, n, k), **pins)
    if scheduler != "one_tile":  # many tiles for each CTA
        check(Spec(), operands(1100, 1304, 456), max_sms=4, swizzle=3, **pins)


@pytest.mark.parametrize(
    ("schedule", "tile", "cluster"),
    [
        ("cooperative", (128, 16), (2, 1)),
        ("cooperative", (128, 224), (1, 2)),
        ("cooperative", (192, 192), (2, 2)),
        ("cooperative", (256, 208), (2, 1)),
        ("pingpong", (64, 48), (1, 2)),
        ("pingpong", (64, 256), (2, 1)),
        ("pingpong", (128, 208), (2, 1)),
        ("pingpong", (192, 128), (1, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("a_order", "b_order"), [("row", "col"), ("col", "row")])
@pytest.mark.other_pins(accepted=False)
def test_other_tiles(schedule, tile, cluster, a_order, b_order):
    tensors = operands(904, 1000, 328, a_order=a_order, b_order=b_order)
    check(Spec(), tensors, schedule=schedule, tile=tile, cluster=cluster, max_sms=8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("a_order", "b_order"), list(itertools.product(["row", "col"], repeat=2)))
def test_operand_layouts(a_order, b_order, dtype):
    tensors = operands(392, 520, 200, a_order=a_order, b_order=b_order, dtype=dtype)
    check(Spec(a_layout=a_order, b_layout=b_order), tensors)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("layout", ["row", "col"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_outputs(dtype, layout, aligned):
    m, n = (392, 520) if aligned else (391, 517)
    spec = Spec(out_dtype=dtype, out_layout=layout)
    check(spec, operands(m, n, 136), tile=(128, 128))
    (result,) = check_allocated(spec, operands(m, n, 136), tile=(128, 128))
    assert result.dtype == dtype
    assert (result if layout == "row" else result.mT).is_contiguous()


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.other_pins(accepted=False)
def test_few_stages(stages):
    check(Spec(), operands(520, 520, 1000), stages=stages, max_sms=2)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((5,), (5,)), ((3,), ()), ((3, 2), (2,)), ((), (2, 2)), ((2, 1), (1, 3)), ((2, 1, 2), (3, 1))],
    ids=str,
)
def test_batches_broadcast(a_batch, b_batch):
    check(Spec(), operands(200, 136, 72, a_batch, b_batch), tile=(128, 128))


def test_batches_with_permuted_and_expanded_dimensions():
    a = rand(3, 100, 4, 64).transpose(1, 2)
    b = rand(1, 1, 64, 72).expand(3, 4, -1, -1)
    out = rand(4, 3, 100, 72).transpose(0, 1)
    run(Spec(), {"a": a, "b": b, "out": out})
    assert_close(out, a.double() @ b.double())


@pytest.mark.parametrize(("m", "k"), [(1, 64), (5, 67)])
def test_batches_flattened_into_rows(m, k):
    tensors = operands(m, 136, k, (6, 7), (1,)) | {"c": rand(6, 7, m, 136), "bias": rand(1, 136)}
    check(Spec(), tensors)
    check_allocated(Spec(), tensors)
    target = {"target": torch.randint(136, (6, 7, m), device=DEVICE)}
    check_allocated(Spec(epilogue=cross_entropy), operands(m, 136, k, (6, 7)) | target)


def test_float64_arguments_and_outputs():
    wide = {"c": rand(130, 72, dtype=torch.float64), "bias": rand(72, dtype=torch.float64)}
    check(Spec(out_dtype=torch.float64), operands(130, 72, 64) | wide)


def test_batch_order_changes_no_bit():
    tensors = operands(200, 264, 72, (5,), (5,))
    (plain,) = check(Spec(), tensors, tile=(128, 128))
    order = ints([3, 0, 4, 1, 2], torch.int64)
    (ordered,) = check(Spec(), tensors | {"batch_order": order}, tile=(128, 128))
    assert torch.equal(plain, ordered)


@pytest.mark.parametrize(("schedule", "tile"), SHAPES, ids=str)
@pytest.mark.parametrize(
    ("c_dtype", "c_order", "n"),
    [(torch.bfloat16, "row", 520), (torch.float32, "col", 520), (torch.float16, "row", 517)],
)
def test_linear(c_dtype, c_order, n, schedule, tile):
    tensors = operands(392, n, 136, (2,), ())
    tensors |= {"c": rand(2, 392, n, dtype=c_dtype, order=c_order), "bias": rand(2, n)}
    pins = {"schedule": schedule, "tile": tile, "max_sms": 2}
    for alpha in (2, -0.5):
        beta = torch.tensor([0.25], device=DEVICE)
        check(Spec(), tensors | {"alpha": alpha, "beta": beta}, **pins)


@pytest.mark.parametrize("beta", [0, torch.zeros((), device=DEVICE)], ids=["number", "tensor"])
def test_zero_beta_hides_c(beta):
    tensors = operands(130, 136, 64) | {"c": rand(130, 136).fill_(torch.nan), "beta": beta}
    assert check(Spec(), tensors)[0].isfinite().all()


def test_out_may_be_c():
    tensors, c = operands(700, 520, 136), rand(700, 520, dtype=torch.float32)
    expected = tensors["a"].double() @ tensors["b"].double() + c.double()
    assert run(Spec(), tensors | {"c": c, "out": c}) is c
    assert_close(c, expected)


def test_out_may_overlap_any_input():
    a, b = rand(1024, 1024), rand(1024, 1024, scale=1 / 32)
    expected = a.double() @ b.double() + a.double().mT
    assert_close(run(Spec(), {"a": a, "b": b, "c": a.mT, "out": a}, max_sms=2), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (40, 24, 0), (0, 0, 0)])
def test_zero_sizes(m, n, k):
    check(Spec(), operands(m, n, k) | {"bias": rand(n)})
    assert run(Spec(), operands(m, n, k, (0,), ())).shape == (0, m, n)


@pytest.mark.parametrize(("m", "n", "k"), [(48, 40, 1), (1, 1, 1), (48, 1, 64), (1, 48, 64)])
@pytest.mark.parametrize("stride", [1, 0, 12345])
def test_dimensions_of_size_one(m, n, k, stride):
    def restride(t):
        strides = [stride if size == 1 else s for size, s in zip(t.shape, t.stride(), strict=True)]
        return t.as_strided(t.shape, strides)

    check(Spec(), {name: restride(t) for name, t in operands(m, n, k).items()}, tile=(64, 64))


@pytest.mark.parametrize(
    "view",
    [
        lambda: rand(200, 3 * 136)[:, 136:272],
        lambda: rand(200 * 136 + 1)[1:].view(200, 136),
        lambda: rand(1, 136).expand(200, -1),
        lambda: rand(200, 1).expand(-1, 136),
        lambda: rand(400, 272)[::2, ::2],
        lambda: rand(200 * 8 + 136).as_strided((200, 136), (8, 1)),
    ],
    ids=["slice", "misaligned", "expanded rows", "expanded columns", "steps", "overlapping"],
)
def test_views(view):
    check(Spec(), {"a": view(), "b": view().mT}, tile=(128, 128))
    check(Spec(), operands(200, 136, 64) | {"c": view()}, tile=(128, 128))


def test_out_with_no_contiguous_dimension():
    tensors, guard = operands(130, 72, 64), Guarded((130, 144), torch.bfloat16)
    run(Spec(), tensors | {"out": guard.tensor[:, ::2]})
    assert_close(guard.tensor[:, ::2], tensors["a"].double() @ tensors["b"].double())
    assert guard.tensor[:, 1::2].isnan().all()


def test_odd_widths():
    check(Spec(), operands(77, 50257, 1001) | {"bias": rand(50257)}, gap=0)


def test_memory_past_an_operand_is_never_multiplied():
    a, b = (rand(256, 256).fill_(torch.nan) for _ in "ab")
    a, b = a[:130, :67].normal_(), b[:67, :72].normal_()
    assert check(Spec(), {"a": a, "b": b})[0].isfinite().all()


@pytest.mark.runtime
@pytest.mark.own_backend
@pytest.mark.parametrize("n", [4104, 4099], ids=["by TMA", "by threads"])
def test_more_than_two_billion_elements(n):
    a = torch.empty(2**19 + 200, 4104, dtype=torch.bfloat16, device=DEVICE).normal_()
    b = rand(4104, n, order="col", scale=1 / 64)
    result = run(Spec(), {"a": a, "b": b, "c": a[:, :n]})
    for rows in (slice(300), slice(-1300, None)):
        assert_close(result[rows], a[rows].double() @ b.double() + a[rows, :n])
    del a, result
    torch.cuda.empty_cache()


def test_a_row_has_the_same_bits_in_any_company():
    spec, tensors = Spec(batch_invariant=True), operands(4096, 1024, 1000)
    whole = run(spec, tensors)
    for m in (1, 16, 70, 900) if DEVICE == "cuda" else ():
        assert torch.equal(run(spec, tensors | {"a": tensors["a"][-m:]}), whole[-m:])
