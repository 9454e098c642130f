import pickle

import pytest
import torch
from prologues import integers, normalised, positional, spread, two_bit

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError
from qgemm.frontend.formats.elements import ELEMENTS

EXACT = {"out_dtype": torch.float32}
GROUP = 16


def two_bit_call():
    codes = torch.randint(0, 4, (24, 200), dtype=torch.uint8)
    packed = sum(codes[:, i::4] << 2 * i for i in range(4))
    scale, levels = torch.rand(4, 24), torch.randn(4)
    tensors = {"a": torch.randn(5, 200).half(), "b": packed.T, "scale": scale, "levels": levels}
    weight = levels[codes.long()].T * spread(scale, 64, 1, (200, 24))
    spec = Spec(b_dtype="u2", b_prologue=two_bit, **EXACT)
    return spec, tensors, tensors["a"].float() @ weight.half().float()


def by_position(x, tile, blocks, groups):
    rows, columns = torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-1])
    return x.float() + tile * spread(blocks, 3, 5, x.shape) + rows % 3 - columns % 4 + groups


def test_a_new_format_is_rounded_to_the_type_of_a():
    spec, tensors, expected = two_bit_call()
    torch.testing.assert_close(qgemm.matmul(spec, tensors), expected)


def test_codes_without_a_prologue_are_their_own_values():
    packed, a = torch.tensor([[0x21], [0xF0]], dtype=torch.uint8), torch.eye(4).bfloat16()
    assert qgemm.matmul(Spec(b_dtype="u4"), a=a, b=packed).flatten().tolist() == [1, 2, 0, 15]


def test_fragment_order_gives_each_lane_its_pairs():
    codes, element = torch.randint(0, 16, (64,), dtype=torch.uint8), ELEMENTS["u4_fragments"]
    words = element.pack(codes).view(torch.int32).view(2, 4)
    for i in range(4):
        pairs = torch.stack([words >> 4 * i & 15, words >> 4 * i + 16 & 15], -1)
        assert pairs.flatten(1).tolist() == codes.view(2, 4, 8)[:, i].tolist()
    assert torch.equal(element.unpack(element.pack(codes)), codes)


@pytest.mark.parametrize("name", "ab")
def test_arguments_refer_to_the_operand_and_take_the_batch(name):
    tensors = {"a": integers(2, 7, 11), "b": integers(11, 6)}
    shape = tensors[name].shape[-2:]
    extra = {"tile": integers(*shape), "blocks": integers(2, -(-shape[0] // 3), -(-shape[1] // 5))}
    values = {key: x.float() for key, x in tensors.items()}
    values[name] = by_position(tensors[name], *extra.values(), torch.arange(2)[:, None, None])
    actual = qgemm.matmul(Spec(**{f"{name}_prologue": positional}, **EXACT), tensors | extra)
    assert torch.equal(actual, values["a"] @ values["b"])


def test_gathered_rows_out_of_range_add_nothing():
    a, b, gain, factor = integers(4, 8), integers(2, 8, 3), integers(2, 8), integers(5)
    index, offsets = torch.tensor([3, -1, 0, 0, 4]), torch.tensor([0, 2, 5])
    spec = Spec(varlen="m", gather=True, a_prologue=normalised, **EXACT)
    actual = qgemm.matmul(
        spec, a=a, b=b, a_index=index, cu_seqlens=offsets, gain=gain, factor=factor
    )
    for row, group in enumerate([0, 0, 1, 1, 1]):
        value = a[index[row] % 4] * gain[group] * factor[row] + 1.5
        assert torch.equal(actual[row], value.float() @ b[group].float() * (0 <= index[row] < 4))


def test_a_ragged_k_keeps_its_groups_apart():
    a, b, gain, factor = integers(4, 9), integers(9, 3), integers(9), integers(2, 4)
    spec = Spec(varlen="k", a_prologue=normalised, **EXACT)
    offsets = torch.tensor([1, 3, 8])
    actual = qgemm.matmul(spec, a=a, b=b, cu_seqlens=offsets, gain=gain, factor=factor)
    for group, span in enumerate((slice(1, 3), slice(3, 8))):
        value = a * gain * factor[group, :, None] + 1.5
        assert torch.equal(actual[group], value[:, span].float() @ b[span].float())


def test_scales_apply_before_the_prologue():
    a, scale, b = integers(3, 8).to(torch.float8_e4m3fn), torch.tensor(4.0), integers(8, 2)
    spec = Spec(a_scale="tensor", a_prologue=qgemm.prologue(lambda x: x + 1), **EXACT)
    actual = qgemm.matmul(spec, a=a, b=b, a_scale=scale)
    assert torch.equal(actual, (a.float() * 4 + 1) @ b.float())


@qgemm.prologue
def times_columns(x, smooth: ql.PerColumn):
    return x * smooth


@qgemm.prologue
def over_rows(x, smooth: ql.PerRow):
    return x / smooth


def test_a_shared_name_is_one_argument():
    a, b, smooth = integers(3, 8), integers(8, 2), 2.0 ** integers(8)
    spec = Spec(a_prologue=times_columns, b_prologue=over_rows, **EXACT)
    assert torch.equal(qgemm.matmul(spec, a=a, b=b, smooth=smooth), a.float() @ b.float())


@qgemm.epilogue
def blockwise(acc, blocks: "ql.Blocks(GROUP // 8, 3) | None" = None):
    return acc * blocks


@pytest.mark.parametrize("leading", [(), (2,)])
def test_blocks_in_an_epilogue_and_their_gradient(leading):
    a, b = torch.randn(2, 5, 4).double(), torch.randn(4, 7).double()
    blocks = torch.randn(*leading, 3, 3, dtype=torch.float64, requires_grad=True)
    actual = qgemm.matmul(Spec(epilogue=blockwise), a=a, b=b, blocks=blocks)
    expected = a @ b * spread(blocks, 2, 3, (5, 7))
    torch.testing.assert_close(actual, expected)
    seed = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(x, blocks, seed) for x in (actual, expected)))


def test_a_plan_is_stored_with_its_prologue():
    spec, tensors, expected = two_bit_call()
    plan = qgemm.Plan.from_json(qgemm.plan(spec, tensors, "h100").to_json())
    assert "two_bit" in plan.explain()
    stored = pickle.loads(pickle.dumps(plan.problem.spec))
    torch.testing.assert_close(qgemm.matmul(stored, tensors, plan=plan), expected)
    with pytest.raises(qgemm.PlanError, match="b_prologue"):
        qgemm.matmul(Spec(b_dtype="u2", **EXACT), a=tensors["a"], b=tensors["b"], plan=plan)


def test_compiles_whole_and_tells_prologues_apart():
    run = torch.compile(qgemm.matmul, backend="aot_eager", fullgraph=True)
    spec, tensors, expected = two_bit_call()
    torch.testing.assert_close(run(spec, tensors), expected)

    @qgemm.prologue
    def negated(codes, scale: ql.Blocks(64, 1), levels: ql.Table):
        return -levels[codes] * scale

    other = Spec(b_dtype="u2", b_prologue=negated, **EXACT)
    torch.testing.assert_close(run(other, tensors), -expected)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ql.sum(x, axis=1), "ql.sum, but a prologue is element-wise"),
        (lambda x: ql.join_pairs(*ql.split_pairs(x)), "ql.split_pairs, but a prologue"),
        (lambda x: (x, x), "returns a tuple"),
    ],
)
def test_a_prologue_is_element_wise(function, cause):
    with pytest.raises(SpecError, match=cause):
        qgemm.matmul(Spec(a_prologue=qgemm.prologue(function)), a=integers(2, 2), b=integers(2, 2))


def test_mistakes_are_named():
    spec, tensors, _ = two_bit_call()
    with pytest.raises(SpecError, match=r"scale has shape \(3, 24\); it needs \(4, 24\)"):
        qgemm.matmul(spec, tensors | {"scale": torch.ones(3, 24)})
    with pytest.raises(SpecError, match="levels is missing: the prologue two_bit"):
        qgemm.matmul(spec, tensors | {"levels": None})
    with pytest.raises(SpecError, match=r"@qgemm\.prologue"):
        Spec(a_prologue=blockwise)
    with pytest.raises(SpecError, match=r"@qgemm\.epilogue"):
        Spec(epilogue=two_bit)
    with pytest.raises(SpecError, match="positive integer"):
        ql.Blocks(0, 1)
    fp32 = {"a": torch.ones(8, 8), "b": torch.ones(8, 8), "smooth": torch.ones(8)}
    with pytest.raises(SpecError, match="b has dtype float32, which only the reference takes"):
        qgemm.plan(Spec(a_prologue=times_columns), fp32, "h100")
