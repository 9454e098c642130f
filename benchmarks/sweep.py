"""Times many plans of each case, for `fit.py` and to see how near the planner's choice is.

Usage: python benchmarks/sweep.py OUTPUT.jsonl [--best N] NAME...
The names are those of `qgemm bench`. `random` gives seeded dense shapes that are not in the
benchmark. `unseen` gives others, to judge the planner by: keep them out of the fit.
"""

import argparse
import json
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import qgemm
from qgemm.bench.cases import BenchCase, Contender, Tensors, operands
from qgemm.bench.families import FAMILIES, select_cases
from qgemm.bench.timing import input_sets, relative_error
from qgemm.planner.plan import candidates
from qgemm.runtime.cache import binary_for
from qgemm.tuning.timing import capture, replay_us

RANDOM_CASES = 40
NEIGHBOURS = 2  # on each side


def random_sizes(rng: random.Random, is_short: bool) -> tuple[int, int, int]:
    """Short products take an H100 less than about 60 us."""
    while True:
        m = round(2 ** rng.uniform(2, 13.3))
        n, k = (x * round(2 ** rng.uniform(8.5, 14) / x) for x in rng.choices((8, 64, 128), k=2))
        if (2 * m * n * k < 35e9 and 2 * k * (m + n) < 150e6) == is_short:
            return m, n, k


def random_cases(family: str) -> Iterator[BenchCase]:
    rng = random.Random(f"{family} sizes")
    for number in range(RANDOM_CASES):
        m, n, k = random_sizes(rng, is_short=number % 2 == 0)
        make, peers = partial(operands, [], m, n, k), {"torch": lambda t: t["a"] @ t["b"]}
        yield BenchCase(f"{family}.{m}x{n}x{k}", 2 * m * n * k, make, qgemm.Spec(), peers)


def plans_of(case: BenchCase, best: int) -> list[qgemm.Plan]:
    """The planner's choice, the best others by its model, and then the best of each other kind."""
    assert case.spec is not None
    chosen = qgemm.plan(case.spec, case.select(case.make()))
    others = [plan for plan in candidates(chosen, 12 * best) if plan != chosen]
    kinds: dict[object, qgemm.Plan] = {}
    for plan in others:
        tiling = plan.config.tiling
        kinds.setdefault((tiling.layout, tiling.cluster, tiling.splits, tiling.cluster_k), plan)
    near = [x for x in kinds.values() if x.estimate.us < 1.25 * chosen.estimate.us]
    return list(dict.fromkeys([chosen, *others[:best], *near]))[: 1 + best * 3 // 2]


def time_shuffled(
    contenders: dict[str, Contender], calls: list[Tensors], rounds: int
) -> dict[str, float]:
    """The clock swings by a tenth with the power limit, so turns come in random order, and each
    is corrected by how slow its neighbours were."""
    graphs = list(capture(contenders, calls).values())
    order = np.concatenate([np.random.permutation(len(graphs)) for _ in range(rounds + 1)])
    times = np.array([replay_us(graphs[i]) for i in order])[len(graphs) :] / len(calls)
    turns = np.argsort(order[len(graphs) :]).reshape(len(graphs), rounds)
    corrected, slowness = times, np.empty_like(times)
    for _ in range(3):
        slowness[turns] = times[turns] / np.median(corrected[turns], axis=1, keepdims=True)
        windows = sliding_window_view(np.pad(slowness, NEIGHBOURS, "reflect"), 2 * NEIGHBOURS + 1)
        corrected = times / np.median(np.delete(windows, NEIGHBOURS, axis=1), axis=1)
    return dict(zip(contenders, np.median(corrected[turns], axis=1).tolist(), strict=True))


def time_plans(case: BenchCase, plans: list[qgemm.Plan], rounds: int) -> list[float]:
    """Each plan's microseconds, and last torch's."""
    calls, peer = input_sets(case), case.peers["torch"]
    expected = case.run(calls[0]).clone()
    contenders: dict[str, Contender] = {
        str(i): partial(case.run, plan=p) for i, p in enumerate(plans)
    }
    for plan, contender in zip(plans, contenders.values(), strict=True):
        if not relative_error(contender(calls[0]), expected) < 3e-3:
            raise SystemExit(f"{case.name}: {plan!r} gives another result")
    peer(calls[0])
    return list(time_shuffled(contenders | {"torch": peer}, calls, rounds).values())


def sweep(cases: list[BenchCase], output: Path, best: int, rounds: int) -> None:
    regrets, errors = [], []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        build, plans = cache(partial(pool.submit, binary_for)), []
        for case in cases:
            plans.append([(plan, build(plan.config)) for plan in plans_of(case, best)])
        for case, building in zip(cases, plans, strict=True):
            group = [plan for plan, binary in building if binary.result()]
            *times, by_torch = time_plans(case, group, rounds)
            torch.cuda.empty_cache()
            tilings = [plan.config.tiling for plan in group]
            row = {"case": case.name, "plan": group[0].to_json(), "tilings": tilings}
            with output.open("a") as file:
                print(json.dumps(row | {"us": times, "torch": by_torch}), file=file)
            print(
                f"{case.name}: {tilings[0]} takes {times[0]:.1f} us (predicted "
                f"{group[0].predicted_us:.1f}); {tilings[times.index(min(times))]} takes "
                f"{min(times):.1f}, and torch {by_torch:.1f}",
                flush=True,
            )
            regrets.append(times[0] / min(times) - 1)
            errors.append(abs(group[0].predicted_us / times[0] - 1))
    print(
        f"On average the first choice is {statistics.fmean(regrets):.1%} slower than the best, at "
        f"worst {max(regrets):.1%}, and its prediction is {statistics.fmean(errors):.1%} off"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--best", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    FAMILIES.update({name: partial(random_cases, name) for name in ("random", "unseen")})
    sweep(select_cases(options.names), options.output, options.best, options.rounds)


if __name__ == "__main__":
    main()
