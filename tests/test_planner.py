import json
import random
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from harness import meta

import qgemm
import qgemm.language as ql
from qgemm import Plan, PlanError, Spec, epilogues
from qgemm.bench.packed import users_format
from qgemm.planner import portfolio
from qgemm.planner.plan import MAX_TILES, candidates, make_plan
from qgemm.planner.target import TARGETS


def dense(m, n, k):
    return {"a": meta(m, k), "b": meta(n, k).mT}


def index(length):
    return meta(length, dtype=torch.int32)


def random_problem(rng):
    m, n, k = (int(2 ** rng.uniform(0, 15)) for _ in range(3))
    n, groups = 2 * n, rng.choice([1, 3, 128])
    varlen = rng.choice([None, None, "m", "k", "masked"])
    gather = varlen != "masked" and rng.random() < 0.4
    symmetric = varlen in (None, "k") and rng.random() < 0.2
    epilogue = epilogues.linear if symmetric else rng.choice([epilogues.linear, epilogues.swiglu])
    m = n if symmetric else m

    def matrix(batched, rows, columns):
        batch = (groups,) * batched
        return rng.choice([meta(*batch, rows, columns), meta(*batch, columns, rows).mT])

    tensors = {"a": matrix(varlen in (None, "masked"), m, k), "b": matrix(varlen != "k", k, n)}
    if varlen:
        tensors["counts" if varlen == "masked" else "offs"] = index(groups)
    if gather:
        tensors["a_index"] = index(k if varlen == "k" else m)
    if epilogue is epilogues.swiglu:
        tensors |= {"halves": rng.random() < 0.5, "keep_preactivation": rng.random() < 0.5}
    elif rng.random() < 0.5:
        tensors |= {"c": matrix(varlen != "m", m, n), "beta": 0.5}
    output = {
        "out_layout": rng.choice(["row", "col"]),
        "out_dtype": rng.choice([None, torch.float32]),
    }
    return Spec(
        varlen=varlen, gather=gather, symmetric=symmetric, epilogue=epilogue, **output
    ), tensors


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.sampled(30)
def test_every_plan_fits_its_target(seed):
    rng = random.Random(seed)
    spec, tensors = random_problem(rng)
    max_sms = rng.choice([None, 1, 7, 100])
    target = TARGETS[rng.choice(["h100", "h100", *TARGETS])]
    plan = qgemm.plan(spec, tensors, target.name, max_sms=max_sms)
    config = plan.config

    assert plan.arch == target.arch and plan.stages >= 2 and plan.smem_bytes <= target.smem_bytes
    assert sum(region.nbytes for region in config.tmem) <= 512
    assert plan.workspace_bytes < 64 << 20
    assert qgemm.plan(spec, tensors, target.name, **plan.decisions).config == config
    for region, following in pairwise(config.regions):
        assert region.offset + region.nbytes == following.offset
    assert all(r.offset % 1024 == 0 for r in config.regions if r.name.endswith(("stages", "slots")))
    registers = sum(role.warps * 32 * role.registers for role in plan.roles)
    assert registers <= config.threads * config.launch_registers <= 65_536
    most = MAX_TILES if plan.scheduler == "one_tile" and not max_sms else max_sms or target.sms
    assert 1 <= plan.clusters * config.cluster_size <= most
    assert 0 < plan.predicted_us < float("inf")
    assert "Warp roles" in plan.explain()
    restored = Plan.from_json(plan.to_json())
    assert restored == plan and hash(restored) == hash(plan)


def test_explain_covers_the_choice_and_its_rivals():
    plan = qgemm.plan(Spec(), dense(4096, 4096, 4096))
    text = plan.explain()
    for expected in ("{} x {} x {}".format(*plan.tile), "loader", "consumer", "a stages", "waves"):
        assert expected in text
    assert f"total {plan.smem_bytes:,} of 232,448" in text and "bound by tensor cores" in text
    assert len(text.partition("Runners-up\n")[2].splitlines()) == 5
    assert "copy" not in text
    assert "bound by HBM" in qgemm.plan(Spec(), dense(1, 14336, 4096)).explain()


def test_predictions_respect_the_floor():
    plan = qgemm.plan(Spec(), dense(8192, 8192, 8192))
    assert 2 * 8192**3 / 989e6 < plan.predicted_us < 2 * 8192**3 / 550e6


@pytest.mark.parametrize(
    ("spec", "tensors", "copies"),
    [
        (Spec(), dense(64, 64, 1001), {"a": "16 bytes", "b": "16 bytes"}),
        (Spec(), dense(64, 50257, 64), {}),
        (Spec(), {"a": meta(64, 192)[:, 64:128], "b": meta(64, 64)}, {}),
        (Spec(), {"a": meta(64, 72)[:, 1:65], "b": meta(64, 64)}, {"a": "16 bytes"}),
        (Spec(), {"a": meta(64, 128)[:, ::2], "b": meta(64, 64)}, {"a": "contiguous"}),
        (Spec(), {"a": meta(2, 1, 64, 64), "b": meta(64, 64).expand(1, 3, -1, -1)}, {}),
        (Spec(varlen="m"), {"a": meta(64, 64), "b": meta(2, 64, 64), "offs": index(2)}, {}),
        (
            Spec(varlen="m"),
            {"a": meta(64, 64).mT, "b": meta(2, 64, 64), "offs": index(2)},
            {"a": "ragged"},
        ),
        (Spec(varlen="k"), {"a": meta(64, 64).mT, "b": meta(64, 64), "offs": index(2)}, {}),
        (Spec(varlen="k"), dense(64, 64, 64) | {"offs": index(2)}, {"a": "ragged", "b": "ragged"}),
    ],
)
def test_copies_are_made_only_when_needed_and_are_shown(spec, tensors, copies):
    lines = [line for line in qgemm.plan(spec, tensors).explain().splitlines() if "copy of" in line]
    for line, (name, reason) in zip(lines, copies.items(), strict=True):
        assert f"copy of {name} " in line and reason in line


def test_batches_against_one_weight_become_rows_unless_something_tells_them_apart():
    def sizes(spec=None, **changes):
        tensors = {"a": meta(8, 4, 3, 64), "b": meta(1, 64, 64), "bias": meta(1, 64)} | changes
        problem = qgemm.plan(spec or Spec(), tensors).problem
        return problem.batches, problem.m

    def with_bias(function):
        def biased(acc, bias: ql.PerColumn):
            return function(acc + bias)

        return Spec(epilogue=qgemm.epilogue(biased))

    assert sizes() == sizes(c=meta(8, 4, 3, 64), out=meta(8, 4, 3, 128)[..., :64]) == (1, 96)
    assert sizes(with_bias(lambda z: ql.sum(z, axis=1))) == (1, 96)
    for apart in (
        sizes(b=meta(4, 64, 64)),
        sizes(bias=meta(4, 64)),
        sizes(c=meta(3, 64)),
        sizes(a=meta(8, 4, 5, 64)[:, :, :3]),
        sizes(Spec(out_layout="col")),
        sizes(with_bias(lambda z: z + ql.row_index())),
        sizes(with_bias(lambda z: ql.sum(z, axis=0))),
    ):
        assert apart == (32, 3)


def test_pins_are_honoured():
    pins = {
        "cluster": (1, 2),
        "stages": 3,
        "schedule": "pingpong",
        "scheduler": "dynamic",
        "swizzle": 4,
    }
    plan = qgemm.plan(
        Spec(), dense(4096, 4096, 4096), tile=(128, 176), split_k=1, max_sms=64, **pins
    )
    assert plan.tile == (128, 176, 64) and plan.clusters == 32
    assert {name: getattr(plan, name) for name in pins} == pins


@pytest.mark.parametrize(
    ("pins", "reason"),
    [
        ({"tile": (100, 128)}, "m among"),
        ({"tile": (128, 100)}, "multiple of 16"),
        ({"tile": (256, 256), "schedule": "cooperative"}, "256 accumulator registers"),
        ({"tile": (192, 256), "swap_ab": False}, "128 accumulator registers"),
        ({"tile": (256, 128), "schedule": "pingpong"}, "m among"),
        ({"tile": (128, 256), "stages": 5}, "shared memory; at most 4 stages"),
        ({"stages": 1}, "at least 2 stages"),
        ({"stages": 0}, "positive integer"),
        ({"tile": 128}, "two positive integers"),
        ({"cluster": (3, 1)}, "cluster needs to be one of"),
        ({"cluster": (2, 1), "max_sms": 1}, "max_sms"),
        ({"scheduler": "one_tile", "max_sms": 8}, "max_sms"),
        ({"schedule": "fast"}, "'cooperative', 'pingpong'"),
        ({"split_k": "all"}, "positive integer, or one of .'stream', 'auto'"),
        ({"scheduler": "clc"}, "sm90 has no 'clc' scheduler"),
        ({"schedule": "swapped", "tile": (16, 96)}, "an n among"),
        ({"tiles": (128, 128)}, "did you mean 'tile'"),
        ({"target": "b200", "tile": (256, 128), "cluster": (1, 1)}, "cluster of 2 along M"),
        ({"target": "b200", "schedule": "pingpong"}, "sm100 has no 'pingpong' schedule"),
        ({"target": "b200", "scheduler": "clc", "max_sms": 8}, "max_sms"),
        ({"target": "spark", "cluster": (2, 1)}, "cluster needs to be one of"),
        ({"target": "a100"}, "one of h100, h200, b200"),
    ],
)
def test_pins_are_refused_with_the_reason(pins, reason):
    with pytest.raises(PlanError, match=reason):
        qgemm.plan(Spec(), dense(4096, 4096, 4096), **pins)


def test_gather_has_its_own_warps_and_no_cluster_along_n():
    tensors = dense(512, 512, 512) | {"a_index": index(4096)}
    assert qgemm.plan(Spec(gather=True), tensors).config.role["gatherer"].warps == 2
    with pytest.raises(PlanError, match="cluster of 1 along N"):
        qgemm.plan(Spec(gather=True), tensors, cluster=(1, 2))


SWEEPS = {
    "dense": (Spec(), lambda m: dense(m, 4096, 4096)),
    "odd width": (Spec(), lambda m: dense(m, 50257, 768)),
    "column-major": (
        Spec(out_layout="col"),
        lambda m: {"a": meta(512, m).mT, "b": meta(512, 1024)},
    ),
    "ragged m": (
        Spec(varlen="m"),
        lambda m: {"a": meta(m, 512), "b": meta(8, 512, 1024), "offs": index(8)},
    ),
    "ragged k": (
        Spec(varlen="k"),
        lambda m: {"a": meta(m, 512).mT, "b": meta(m, 1024), "offs": index(8)},
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_every_token_count_shares_24_kernels(name):
    spec, make = SWEEPS[name]
    counts = [*range(1, 70), *range(70, 16385, 53), 16384]
    assert len({qgemm.plan(spec, make(m)).config for m in counts}) <= 24


def test_a_plan_does_not_depend_on_which_sizes_came_first():
    def choose(counts):
        portfolio.known_portfolios.clear()
        return {m: make_plan(*problem(m)) for m in counts}

    def problem(m):
        plan = qgemm.plan(Spec(), dense(m, 2200, 3000))
        return plan.problem, plan.target, plan.pins

    counts = range(1, 16385, 397)
    assert choose(counts) == choose(reversed(counts))


@pytest.mark.parametrize("layer", [(4096, 4096), (1536, 8960), (11008, 1024)])
def test_the_portfolio_costs_little_by_the_model(layer):
    rng = random.Random(0)
    plans = [qgemm.plan(Spec(), dense(int(2 ** rng.uniform(0, 14)), *layer)) for _ in range(40)]
    regrets = [plan.predicted_us / candidates(plan, 1)[0].predicted_us - 1 for plan in plans]
    assert sum(regrets) / len(regrets) < 0.01 and max(regrets) < 0.08


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
def test_decisions_give_each_candidate_again(target):
    tensors = dense(2304, 4096, 4096)
    for plan in candidates(qgemm.plan(Spec(), tensors, target), 12):
        again = qgemm.plan(Spec(), tensors, target, **plan.decisions)
        assert (again.config, again.split) == (plan.config, plan.split)


def test_few_tiles_split_k():
    long_k, decode = (qgemm.plan(Spec(), dense(*s)) for s in [(512, 512, 65536), (1, 576, 7168)])
    assert long_k.split_k > 1 and long_k.clusters * long_k.config.cluster_size > 100
    assert "summed in a fixed order" in long_k.explain()
    assert decode.split_k == decode.cluster_k > 2 and decode.workspace_bytes == 0
    assert "distributed shared memory" in decode.explain()


@pytest.mark.parametrize(("size", "half"), [(2, 33), (3, 19), (4, 15), (6, 8), (8, 7)])
def test_a_launch_starts_late_once_it_takes_over_half_of_the_clusters_that_fit(size, half):
    """That is under half of the SMs, of which larger clusters leave some idle."""
    pins = {"schedule": "swapped", "tile": (8, 64), "cluster": (1, 1), "cluster_k": size}
    fewer, at_half, more = (
        qgemm.plan(Spec(), dense(8, 64 * clusters, 512), **pins).estimate.modelled_us
        for clusters in (half - 1, half, half + 1)
    )
    assert at_half - fewer < 0.1 and more - at_half > 0.3


@pytest.mark.parametrize(("tile", "stages"), [((128, 128), 6), ((256, 128), 4), ((96, 256), 4)])
def test_the_most_stages_that_a_release_took_still_fit(tile, stages):
    """With no matrix to store, the transposition has the output buffers' place to itself."""
    spec = Spec(epilogue=qgemm.epilogue(lambda acc: qgemm.language.sum(acc, axis=1)))
    pins = {"schedule": "swapped", "tile": tile, "stages": stages}
    assert qgemm.plan(spec, dense(300, 2048, 4096), **pins).stages == stages


def test_only_a_b_that_is_read_once_leaves_l2_first():
    def is_read_once(tensors):
        return qgemm.plan(Spec(), tensors, tile=(128, 128), cluster=(1, 1)).sizes.b_is_read_once

    assert is_read_once(dense(128, 64, 512)) and not is_read_once(dense(129, 64, 512))
    assert is_read_once(dense(500, 4096, 16384)) and not is_read_once(dense(500, 4096, 32768))
    assert is_read_once(dense(600, 4096, 4096)) and not is_read_once(dense(600, 4096, 16384))
    assert not is_read_once(dense(2000, 4096, 1024))  # its two bands each read B
    assert is_read_once({"a": meta(4, 16, 512), "b": meta(4, 512, 512)})
    assert not is_read_once({"a": meta(4, 24, 512)[:, :16], "b": meta(512, 512)})


def test_large_tiles_multicast_among_four_only_where_rows_straddle_lines():
    def clusters(k):
        plan = qgemm.plan(Spec(), dense(800, 2944, k), tile=(160, 128), split_k=1)
        return {x.cluster for x in candidates(plan, 100)}

    assert clusters(7208) - clusters(7168) == {(1, 4), (4, 1), (2, 2)}


def test_sharers_overlap_their_boxes_where_a_tile_does_not_divide():
    plan = qgemm.plan(Spec(), dense(600, 1536, 512), tile=(120, 64), cluster=(1, 4))
    a = plan.config.loads[0]
    assert (a.boxes, a.box.lines, a.overlap, a.stage_bytes) == (4, 32, 8, 120 * 128)


def test_stages_leave_room_in_l1_for_scales_that_threads_fetch():
    weights = {"a": meta(16, 4096), "b": meta(4096, 2048, dtype=torch.uint8).mT}
    scales = meta(4096, 128, dtype=torch.uint8)
    spec = Spec(b_dtype="e2m1", b_scale="mx")
    plain = partial(qgemm.plan, spec, weights | {"b_scale": scales.mT}, tile=(16, 128))
    blocked = Spec(b_dtype="e2m1", b_scale="mx", scale_layout="blocked")
    by_tma = qgemm.plan(blocked, weights | {"b_scale": scales.flatten()}, tile=(16, 128))
    assert plain().smem_bytes < 164 << 10 < by_tma.smem_bytes
    assert plain(stages=by_tma.stages).stages == by_tma.stages


def test_batch_invariance_never_splits_k():
    spec, tensors = Spec(batch_invariant=True), dense(512, 512, 65536)
    assert qgemm.plan(spec, tensors).split_k == 1
    with pytest.raises(PlanError, match="batch_invariant=True rules out"):
        qgemm.plan(spec, tensors, split_k=2)


@pytest.mark.parametrize("seed", range(30))
def test_the_workspace_does_not_grow_with_the_product(seed):
    rng = random.Random(seed)
    total, groups = int(2 ** rng.uniform(8, 24)), rng.choice([1, 8, 1280])
    ragged_k = {"a": meta(total, 1536).mT, "b": meta(total, 512), "offs": index(groups)}
    for spec, tensors in [(Spec(), dense(total, 4096, 8192)), (Spec(varlen="k"), ragged_k)]:
        assert qgemm.plan(spec, tensors).workspace_bytes < 64 << 20


def test_an_endless_epilogue_is_refused():
    @qgemm.epilogue
    def endless(acc):
        for _ in range(9000):
            acc = acc * acc
        return acc

    with pytest.raises(qgemm.SpecError, match="9,001 operations; a kernel takes at most 8,192"):
        qgemm.plan(Spec(epilogue=endless), dense(64, 64, 64))


def test_a_plan_serves_other_sizes_but_not_another_product():
    plan = qgemm.plan(Spec(), dense(512, 512, 512))
    assert qgemm.matmul(Spec(), dense(3, 5, 7), plan=plan).shape == (3, 5)
    with pytest.raises(PlanError, match="another product: its epilogue"):
        qgemm.matmul(Spec(epilogue=epilogues.relu), dense(512, 512, 512), plan=plan)


def test_a_stored_plan_of_format_one_still_opens():
    plan = Plan.from_json((Path(__file__).parent / "golden/plan_v1.json").read_text())
    assert (plan.tile, plan.cluster, plan.stages) == ((128, 256, 64), (1, 1), 3)
    assert plan.problem.spec.varlen == "m" and "swiglu" in plan.explain()


def damaged(**changes):
    return json.dumps(json.loads(qgemm.plan(Spec(), dense(64, 64, 64)).to_json()) | changes)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "Expecting"),
        ("[]", "format"),
        (damaged(version=99), "version is 99"),
        (damaged(stages=500), "do not fit"),
        (damaged(problem={}), "'spec' is missing"),
        (damaged(tile="big"), "tile is"),
    ],
    ids=range(6),
)
def test_damaged_plans_are_refused(text, reason):
    with pytest.raises(PlanError, match=reason):
        Plan.from_json(text)


@pytest.mark.parametrize("m", [256, 2048])
def test_both_warpgroups_decode_a_prologue_for_many_rows(m):
    """Ping-pong took up to a quarter longer, since one warpgroup then decodes at a time."""
    tensors = {"a": meta(m, 4096), "b": meta(14336, 2048, dtype=torch.uint8).mT}
    tensors |= {"scale": meta(14336, 32).mT, "levels": meta(16, dtype=torch.float32)}
    plan = qgemm.plan(Spec(b_dtype="u4", b_prologue=users_format), tensors)
    assert plan.swap_ab and plan.config.pingpong_groups == 1
