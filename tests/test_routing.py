import pytest
import torch

import qgemm
from qgemm.planner.target import TARGETS
from qgemm.runtime.cache import binary_for
from qgemm.runtime.rehearsal import Rehearsal
from qgemm.runtime.resources import read_resources
from qgemm.runtime.routing import launch_route


def test_route_sorts_choices_by_expert_and_drops_bad_ones():
    routing = qgemm.route(torch.tensor([[2, 0], [-1, 2], [0, 4]]), experts=4)
    assert routing.cu_seqlens.tolist() == [0, 2, 2, 4, 4]
    assert routing.a_index.tolist() == [0, 2, 0, 1, -1, -1]
    assert routing.positions.tolist() == [[2, 0], [-1, 3], [1, -1]]
    assert routing.order.tolist() == [1, 4, 0, 3, 2, 5]
    assert {part.dtype for part in routing} == {torch.int32}


@pytest.mark.parametrize("experts", [1, 5, 2**15 - 2, 2**15 - 1, 2**15])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_route_follows_a_plain_sort_at_every_edge(experts, dtype):
    limits = torch.iinfo(dtype)
    edges = [limits.min, -experts - 2, -2, -1, 0, experts - 1, experts, 2**16, limits.max]
    ids = torch.tensor(edges, dtype=dtype)[torch.randint(len(edges), (3, 30))].T
    keys = [key if 0 <= key < experts else experts for key in ids.flatten().tolist()]
    order = sorted(range(90), key=keys.__getitem__)
    routing = qgemm.route(ids, experts)
    assert routing.order.tolist() == order
    assert routing.a_index.tolist() == [i // 3 if keys[i] < experts else -1 for i in order]
    rows = [order.index(i) if keys[i] < experts else -1 for i in range(90)]
    assert routing.positions.flatten().tolist() == rows
    counts = torch.tensor(keys).bincount(minlength=experts)[:experts]
    assert routing.cu_seqlens.tolist() == [0, *counts.cumsum(0).tolist()]


def test_combine_sums_each_tokens_weighted_rows():
    ids, x, weights = torch.randint(-1, 5, (40, 3)), torch.randn(40, 6), torch.rand(40, 3)
    routing = qgemm.route(ids, 5)
    y = torch.where(routing.a_index[:, None] >= 0, x[routing.a_index], torch.nan)
    torch.testing.assert_close(qgemm.combine(y, routing), x * (ids >= 0).sum(1, keepdim=True))
    expected = x * (weights * (ids >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(qgemm.combine(y, routing, weights), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_shapes(tokens, device):
    routing = qgemm.route(torch.zeros(tokens, 2, dtype=torch.int32, device=device), 3)
    assert routing.cu_seqlens.shape == (4,)
    assert qgemm.combine(torch.zeros(2 * tokens, 8, device=device), routing).shape == (tokens, 8)


def test_bad_arguments():
    routing = qgemm.route(torch.zeros(4, 2, dtype=torch.int64), 3)
    for call, message in [
        (lambda: qgemm.route(torch.zeros(4, 2), 3), "expert_ids has dtype"),
        (lambda: qgemm.route(routing.positions, 0), "experts is 0"),
        (lambda: qgemm.combine(torch.zeros(7, 8), routing), "needs 8 rows"),
        (lambda: qgemm.combine(torch.zeros(8, 8), routing, torch.zeros(4, 3)), r"needs \(4, 2\)"),
        (lambda: qgemm.combine(torch.zeros(8, 8, device="meta"), routing), "positions is on cpu"),
    ]:
        with pytest.raises(qgemm.SpecError, match=message):
            call()


def test_route_is_one_kernel_that_does_not_spill():
    recipes, ids = [], torch.empty(8, 4, dtype=torch.int64, device="meta")
    for name in ("h100", "b200", "rtx5090"):
        with Rehearsal(TARGETS[name], None, recipes.append).running():
            qgemm.route(ids.int(), 32) if name == "b200" else launch_route(ids, 32, ids.half())
    assert [recipe.name for recipe in recipes] == ["route"] * 3
    assert not any(read_resources(binary_for(x).cubin, 0).spill_bytes for x in recipes)
