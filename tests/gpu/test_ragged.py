import random

import pytest
import torch
from groups import GROUPINGS, everything, everything_for, indices, ragged_k, ragged_m
from harness import (
    DEVICE,
    Guarded,
    assert_close,
    check,
    check_allocated,
    ints,
    offsets,
    operands,
    rand,
    run,
)

import qgemm
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

PINS = [
    {"schedule": "cooperative", "tile": (128, 256), "cluster": (2, 1), "scheduler": "static"},
    {"schedule": "pingpong", "tile": (128, 128), "cluster": (1, 1), "scheduler": "dynamic"},
    {"schedule": "cooperative", "tile": (256, 128), "cluster": (1, 1), "scheduler": "one_tile"},
    {"schedule": "pingpong", "tile": (64, 128), "cluster": (2, 1), "scheduler": "static"},
]


def few_sms(pins):
    return pins if pins["scheduler"] == "one_tile" else pins | {"max_sms": 6}


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("pins", PINS, ids=str)
def test_ragged_m(pins, gather):
    for sizes in GROUPINGS:
        tensors = ragged_m(sizes, before=7, after=39, gather=gather)
        check(Spec(varlen="m", gather=gather), tensors, **few_sms(pins))


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("pins", PINS, ids=str)
def test_ragged_k(pins, gather):
    for sizes in GROUPINGS:
        tensors = ragged_k(sizes, before=7, after=39, gather=gather)
        (result,) = check(Spec(varlen="k", gather=gather), tensors, **few_sms(pins))
        assert not result[[size == 0 for size in sizes]].any()


@pytest.mark.parametrize("pins", PINS, ids=str)
def test_masked(pins):
    counts = [0, 300, 1, 129, 64]
    tensors = operands(300, 264, 136, (5,), (5,)) | {"counts": ints(counts), "expected_rows": 100}
    for group, count in enumerate(counts):
        tensors["a"][group, count:] = torch.nan
    check(Spec(varlen="masked"), tensors | {"c": rand(5, 300, 264)}, **few_sms(pins))


@pytest.mark.parametrize("varlen", ["m", "k"])
@pytest.mark.other_pins(accepted=False)
def test_clusters_along_n(varlen):
    tensors = (ragged_m if varlen == "m" else ragged_k)(GROUPINGS[0], n=600)
    check(Spec(varlen=varlen), tensors, tile=(128, 256), cluster=(1, 2))


@pytest.mark.parametrize("varlen", ["m", "k"])
def test_random_groupings_against_a_loop(varlen):
    for seed in range(12):
        rng = random.Random(seed)
        groups = rng.choice([1, 5, 31, 32, 33, 100, 3000])
        largest = 20 if groups > 100 else 400
        sizes = [rng.choice([0, 1, rng.randrange(largest)]) for _ in range(groups)]
        tensors = ragged_m(sizes, 72, 40) if varlen == "m" else ragged_k(sizes, 40, 72)
        bounds = tensors.pop("cu_seqlens").tolist()
        tensors |= {
            "offs": ints(bounds[1:], torch.int64),
            "batch_order": torch.randperm(groups, device=DEVICE),
        }
        result = run(Spec(varlen=varlen), tensors, tile=(128, 64), cluster=(1, 1))
        a, b = tensors["a"].double(), tensors["b"].double()
        spans = [slice(*bounds[g : g + 2]) for g in range(groups)]
        if varlen == "m":
            assert_close(result, torch.cat([a[span] @ b[g] for g, span in enumerate(spans)]))
        else:
            assert_close(result, torch.stack([a[:, span] @ b[span] for span in spans]))


@pytest.mark.parametrize("layout", ["row", "col"])
@pytest.mark.parametrize("gather", [False, True])
def test_any_epilogue_on_ragged_rows(gather, layout):
    tensors = ragged_m(GROUPINGS[0], n=256, before=9, after=39, gather=gather)
    tensors = everything_for(tensors, (sum(GROUPINGS[0]) + 48,), 6)
    spec = Spec(varlen="m", gather=gather, epilogue=everything, out_layout=layout)
    check(spec, tensors)
    check_allocated(spec, tensors)


def test_any_epilogue_on_masked_rows():
    tensors = operands(200, 256, 72, (4,), (4,)) | {"counts": ints([0, 200, 17, 130], torch.int64)}
    spec = Spec(varlen="masked", epilogue=everything)
    check(spec, everything_for(tensors, (4, 200), 4))
    check_allocated(spec, everything_for(tensors, (4, 200), 4))


def test_any_epilogue_on_ragged_k():
    tensors = everything_for(ragged_k(GROUPINGS[0], n=256), (6, 200), 6)
    check(Spec(varlen="k", epilogue=everything), tensors)


def test_halves_off_a_boundary_with_a_ragged_k():
    tensors = ragged_k(GROUPINGS[1], n=220, gather=True) | {"halves": True}
    check(Spec(varlen="k", gather=True, epilogue=epilogues.swiglu), tensors)


def test_rows_past_the_last_offset_are_zero():
    (result,) = check_allocated(Spec(varlen="m"), ragged_m([200, 401], n=261, after=39))
    assert not result[601:].any()


def test_no_groups_and_no_rows():
    assert not check_allocated(Spec(varlen="m"), ragged_m([], after=20))[0].any()
    assert check_allocated(Spec(varlen="m"), ragged_m([0, 0]))[0].shape == (0, 264)
    assert not check_allocated(Spec(varlen="k"), ragged_k([0, 0]))[0].any()
    nothing = {"a": rand(0, 64), "b": rand(64, 72), "a_index": ints([-1, 0, 5])}
    assert not check_allocated(Spec(gather=True), nothing)[0].any()


def test_a_contiguous_ragged_axis_is_copied():
    check(Spec(varlen="m"), ragged_m(GROUPINGS[1], a_order="col", b_order="row"))
    along_k = operands(200, 264, 259) | {"cu_seqlens": offsets(GROUPINGS[1])}
    check(Spec(varlen="k"), along_k)


@pytest.mark.parametrize("a_batch", [(), (3,)])
def test_dense_gather(a_batch):
    a = rand(*a_batch, 300, 136).fill_(torch.nan)[..., :131].normal_()
    index = indices(3 * 500, 300).view(3, 500)
    tensors = {"a": a, "b": rand(131, 264), "bias": rand(264)}
    check(Spec(gather=True), tensors | {"a_index": index})
    check(Spec(gather=True), tensors | {"a_index": index[0, ::2]})


def test_gather_along_k_stops_at_the_last_row():
    tensors = ragged_k(GROUPINGS[1], gather=True)
    check(Spec(varlen="k", gather=True), tensors | {"a": tensors["a"][:131]})


def scatter_index(total, rows):
    index = torch.randperm(rows, device=DEVICE)[:total]
    index[::13], index[1::19] = -1, rows
    return index


@pytest.mark.parametrize(("n", "layout"), [(264, "row"), (261, "row"), (264, "col")])
def test_scatter(n, layout):
    tensors = operands(500, n, 72, (2,), ()) | {
        "out_index": scatter_index(500, 600),
        "c": rand(500, n),
    }
    check(Spec(scatter=True, out_layout=layout), tensors, out_rows=600)


def test_gather_and_scatter_with_any_epilogue():
    total = sum(GROUPINGS[0]) + 39
    tensors = everything_for(ragged_m(GROUPINGS[0], n=256, after=39, gather=True), (total,), 6)
    spec = Spec(varlen="m", gather=True, scatter=True, epilogue=everything)
    check(spec, tensors | {"out_index": scatter_index(total, 2000).int()}, out_rows=2000)


def test_symmetric_with_gather_and_ragged_k():
    x, index = rand(700, 264, scale=0.2), torch.randint(700, (400,), device=DEVICE)
    check(
        Spec(symmetric=True, varlen="k"), {"a": x.mT, "b": x, "cu_seqlens": offsets([90, 0, 610])}
    )
    check(Spec(symmetric=True, gather=True), {"a": x, "b": x[index].mT, "a_index": index})


def test_weight_gradients_accumulate_in_place():
    spec, tensors = Spec(varlen="k", gather=True), ragged_k(GROUPINGS[0], gather=True)
    gradient = rand(6, 200, 264, dtype=torch.float32)
    wide = {name: tensors[name].double() for name in "ab"}
    expected = gradient + 2 * qgemm.reference(spec, tensors | wide)
    for _ in range(2):
        run(spec, tensors | {"c": gradient, "out": gradient})
    assert_close(gradient, expected)


@pytest.mark.parametrize("mode", ["m", "k", "masked", "gather m", "gather k"])
def test_wrong_offsets_stay_inside_their_tensors(mode):
    gather, varlen = mode.startswith("gather"), mode.split()[-1]
    spec = Spec(varlen=varlen, gather=gather, epilogue=epilogues.swiglu)
    for wrong in (
        [500, 3, 400, -7, 2**31 - 1],
        [-(2**62), 2**62, 0, 2**32 + 5, 9],
        [0, 400] * 2 + [0],
    ):
        wrong = ints(wrong, torch.int64)
        if varlen == "masked":
            tensors = operands(400, 256, 72, (4,), (4,)) | {"counts": wrong[:4]}
        else:
            make = ragged_m if varlen == "m" else ragged_k
            tensors = make([100] * 4, n=256, gather=gather) | {"cu_seqlens": wrong}
        guard = Guarded(
            {"m": (400, 128), "k": (4, 200, 128), "masked": (4, 400, 128)}[varlen], torch.bfloat16
        )
        run(spec, tensors | {"out": guard.tensor, "batch_order": wrong[1:]})
        guard.assert_guards_intact()


@pytest.mark.runtime
def test_gather_and_scatter_past_two_billion_elements():
    x = torch.empty(2**21 + 300, 1024, dtype=torch.bfloat16, device=DEVICE)
    index, b = torch.arange(2**21, 2**21 + 300, device=DEVICE).int(), rand(1024, 1024, scale=1 / 32)
    x[index] = rand(300, 1024)
    expected = x[index].double() @ b.double()
    assert_close(run(Spec(gather=True), {"a": x, "b": b, "a_index": index}), expected)
    ragged = {"a": x, "b": b[None], "cu_seqlens": offsets([300], 2**21)}
    assert_close(run(Spec(varlen="m"), ragged)[index], expected)
    run(Spec(scatter=True), {"a": x[index], "b": b, "out_index": index, "out": x})
    assert_close(x[index], expected)
    del x, ragged
    torch.cuda.empty_cache()


@pytest.mark.runtime
@pytest.mark.parametrize(
    ("width", "dtype"), [(520, torch.bfloat16), (77, torch.float16), (64, torch.float32)]
)
def test_route_and_combine(width, dtype):
    ids = torch.randint(-1, 9, (333, 4), device=DEVICE)
    y, weights = rand(333 * 4, width, dtype=dtype), rand(333, 4, dtype=torch.float32)
    qgemm.combine(y, qgemm.route(ids, 8), weights)
    torch.cuda.set_sync_debug_mode("error")
    try:
        routing = qgemm.route(ids, 8)
        result = qgemm.combine(y, routing, weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_cpu = qgemm.route(ids.cpu(), 8)
    assert all(torch.equal(x.cpu(), y) for x, y in zip(routing, on_cpu, strict=True))
    assert_close(result.cpu(), qgemm.combine(y.cpu().double(), on_cpu, weights.cpu()))
    assert_close(qgemm.combine(y, routing).cpu(), qgemm.combine(y.cpu().double(), on_cpu))
    assert torch.equal(result, qgemm.combine(y, routing, weights))
