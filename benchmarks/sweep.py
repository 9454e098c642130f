"""Times many plans of each case, for `fit.py` and to see how near the planner's choice is.

Usage: python benchmarks/sweep.py OUTPUT.jsonl [--best N] NAME...
The names are those of `qgemm bench`. `random` gives seeded products that are not in the
benchmark. `unseen` gives others, to judge the planner by: keep them out of the fit.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from fit import REVISION, is_heavy
from random_cases import COUNTS, random_cases

import qgemm
from qgemm.bench.cases import BenchCase, Contender, Tensors
from qgemm.bench.families import FAMILIES, select_cases
from qgemm.bench.timing import input_sets, relative_error
from qgemm.planner.plan import candidates
from qgemm.runtime.cache import binary_for
from qgemm.tuning.timing import capture, levelled_medians, replay_us

GRAPH_US, NEAR = 700, 1.3
BATCH, HEATING_SECONDS = 16, 0.2


class Captured(NamedTuple):
    case: BenchCase
    plans: list[qgemm.Plan]
    graphs: list[torch.cuda.CUDAGraph]  # of each plan, and then torch's if it has the product
    calls: list[Tensors]


def plans_of(case: BenchCase, best: int) -> list[qgemm.Plan]:
    """The planner's choice, the best others by its model, and twice as many from further down.

    Those are drawn by a hash of their kernel, so that cases share what they compile.
    """
    assert case.spec is not None
    chosen = qgemm.plan(case.spec, case.select(case.make()))
    ranked = candidates(chosen, 40 * best)
    near = [x for x in ranked[best:] if x.estimate.us < NEAR * ranked[0].estimate.us]

    def lateness(plan: qgemm.Plan) -> float:
        luck = zlib.crc32(str(plan.tiling).encode()) / 2**32
        return luck + (plan.estimate.us / ranked[0].estimate.us - 1) / (NEAR - 1)

    return list(dict.fromkeys([chosen, *ranked[:best], *sorted(near, key=lateness)[: 2 * best]]))


def captured(case: BenchCase, plans: list[qgemm.Plan]) -> Captured:
    calls = input_sets(case)[: max(round(GRAPH_US / plans[0].predicted_us), 2)]
    expected = case.run(calls[0]).clone()
    contenders: dict[str, Contender] = {
        str(i): partial(case.run, plan=p) for i, p in enumerate(plans)
    }
    for plan, contender in zip(plans, contenders.values(), strict=True):
        if not relative_error(contender(calls[0]), expected) < 3e-3:
            raise SystemExit(f"{case.name}: {plan!r} gives another result")
    if peer := case.peers.get("torch"):
        peer(calls[0])
        contenders["torch"] = peer
    return Captured(case, plans, list(capture(contenders, calls).values()), calls)


def call_us(item: Captured, rounds: int, rests: bool) -> list[float]:
    times = np.empty((rounds + 1, len(item.graphs)))
    for row in times:
        for i in random.sample(range(len(row)), len(row)):
            row[i] = replay_us(item.graphs[i])
            if rests:
                time.sleep(row[i] / 1e6)
    return [us / len(item.calls) for us in levelled_medians(times[1:])]


def timed(batch: list[Captured], rounds: int) -> Iterator[dict[str, Any]]:
    """Each case is timed with rests as long as its work, and a heavy one also at the power limit.

    There all plans share one low clock, which favours those that lean on L2, and slows a split.
    """
    rested = [call_us(item, rounds, rests=True) for item in batch]
    heavy, start = [x for x in batch if is_heavy(x.plans[0])], time.monotonic()
    while heavy and time.monotonic() < start + HEATING_SECONDS:
        replay_us(random.choice(heavy).graphs[0])
    throttled = [call_us(x, rounds, rests=False) if is_heavy(x.plans[0]) else [] for x in batch]
    for (case, plans, *_), us, hot in zip(batch, rested, throttled, strict=True):
        row = {"case": case.name, "plan": plans[0].to_json(), "tilings": [x.tiling for x in plans]}
        row |= {"revision": REVISION, "placed": [x.is_placed for x in plans]}
        row["swizzles"] = [x.swizzle for x in plans]
        for prefix, times in ("", us), ("throttled_", hot):
            row[f"{prefix}us"] = times[: len(plans)]
            row[f"{prefix}torch"] = times[-1] if len(times) > len(plans) else None
        yield row


def record(row: dict[str, Any], plans: list[qgemm.Plan], output: Path) -> None:
    with output.open("a") as file:
        print(json.dumps(row), file=file)
    times, by_torch = row["us"], row["torch"]
    print(
        f"{row['case']}: {plans[0].tiling} takes {times[0]:.1f} us (predicted "
        f"{plans[0].predicted_us:.1f}); {plans[np.argmin(times)].tiling} takes "
        f"{min(times):.1f}" + (f", and torch {by_torch:.1f}" if by_torch else ""),
        flush=True,
    )


def sweep(cases: list[BenchCase], output: Path, best: int, rounds: int) -> None:
    regrets, errors = [], []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        build = cache(partial(pool.submit, binary_for))
        builds = [[(x, build(x.config)) for x in plans_of(case, best)] for case in cases]
        ready = (
            captured(case, [plan for plan, binary in building if binary.result()])
            for case, building in zip(cases, builds, strict=True)
        )
        while batch := list(islice(ready, BATCH)):
            for (_, plans, *_), row in zip(batch, timed(batch, rounds), strict=True):
                record(row, plans, output)
                regrets.append(row["us"][0] / min(row["us"]) - 1)
                errors.append(abs(plans[0].predicted_us / row["us"][0] - 1))
            batch.clear()  # or its graphs would stay while the next is captured
            torch.cuda.empty_cache()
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
    FAMILIES.update({name: partial(random_cases, name) for name in COUNTS})
    sweep(select_cases(options.names), options.output, options.best, options.rounds)


if __name__ == "__main__":
    main()
