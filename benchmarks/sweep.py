"""Times many plans of each case, for `fit.py` and to see how near the planner's choice is.

Usage: python benchmarks/sweep.py OUTPUT.jsonl [--best N] CASE_PREFIX...
The prefix `random` gives seeded dense shapes that are not in the benchmark. `unseen` gives others,
to judge the planner by: keep them out of the fit.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import qgemm
from qgemm.bench.cases import BenchCase, Contender, Tensors, operands
from qgemm.bench.families import FAMILIES
from qgemm.bench.timing import input_sets, relative_error
from qgemm.planner.plan import candidates
from qgemm.runtime.cache import binary_for
from qgemm.tuning.timing import capture, replay_us

RANDOM_CASES = 40
BURST_SECONDS, PAUSE_SECONDS = 0.1, 0.03


def random_cases(family: str) -> Iterator[BenchCase]:
    rng = random.Random(f"{family} sizes")
    for _ in range(RANDOM_CASES):
        m, n, k = (8 * round(2 ** rng.uniform(low, 13.3) / 8) for low in (3, 9.5, 8.5))
        make, peers = partial(operands, [], m, n, k), {"torch": lambda t: t["a"] @ t["b"]}
        yield BenchCase(f"{family}.{m}x{n}x{k}", 2 * m * n * k, make, qgemm.Spec(), peers)


def plans_of(case: BenchCase, best: int) -> list[qgemm.Plan]:
    """The planner's choice, the best others by its model, and half as many from further down."""
    assert case.spec is not None
    chosen = qgemm.plan(case.spec, case.select(case.make()))
    others = [plan for plan in candidates(chosen, 6 * best) if plan != chosen]
    further = [plan for plan in others[best:] if plan.predicted_us < 1.5 * chosen.predicted_us]
    return [chosen, *others[:best], *random.Random(0).sample(further, min(best // 2, len(further)))]


def time_shuffled(
    contenders: dict[str, Contender], calls: list[Tensors], rounds: int
) -> dict[str, float]:
    """The clock swings with the power limit, so turns come in random order.

    Pauses keep the card as warm as the benchmark's own bursts do.
    """
    graphs, rng = capture(contenders, calls), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    rested = time.perf_counter()
    for _ in range(rounds + 1):
        for name in rng.sample(list(graphs), len(graphs)):
            samples[name].append(replay_us(graphs[name]) / len(calls))
            if time.perf_counter() - rested > BURST_SECONDS:
                time.sleep(PAUSE_SECONDS)
                replay_us(graphs[name])
                rested = time.perf_counter()
    return {name: statistics.fmean(sorted(times[1:])[1:-1]) for name, times in samples.items()}


def time_plans(case: BenchCase, plans: list[qgemm.Plan], rounds: int) -> list[float]:
    calls = input_sets(case)
    expected = case.run(calls[0]).clone()
    contenders: dict[str, Contender] = {
        str(i): partial(case.run, plan=p) for i, p in enumerate(plans)
    }
    for plan, contender in zip(plans, contenders.values(), strict=True):
        if not relative_error(contender(calls[0]), expected) < 3e-3:
            raise SystemExit(f"{case.name}: {plan!r} gives another result")
    return list(time_shuffled(contenders, calls, rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("prefixes", nargs="+")
    parser.add_argument("--best", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    families = FAMILIES | {name: partial(random_cases, name) for name in ("random", "unseen")}
    wanted = dict.fromkeys(prefix.split(".")[0] for prefix in options.prefixes)
    cases = [c for f in wanted for c in families[f]() if c.name.startswith(tuple(options.prefixes))]
    plans = [plans_of(case, options.best) for case in cases]

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        configs = dict.fromkeys(plan.config for group in plans for plan in group)
        building = {config: pool.submit(binary_for, config) for config in configs}
        regrets, errors = [], []
        for case, group in zip(cases, plans, strict=True):
            for plan in group:
                building[plan.config].result()
            times = time_plans(case, group, options.rounds)
            torch.cuda.empty_cache()
            with options.output.open("a") as file:
                for plan, us in zip(group, times, strict=True):
                    print(
                        json.dumps({"case": case.name, "us": us, "plan": plan.to_json()}), file=file
                    )
            fastest = group[times.index(min(times))].config.tiling
            print(
                f"{case.name}: {group[0].config.tiling} takes {times[0]:.1f} us "
                f"(predicted {group[0].predicted_us:.1f}); {fastest} takes {min(times):.1f}",
                flush=True,
            )
            regrets.append(times[0] / min(times) - 1)
            errors.append(abs(group[0].predicted_us / times[0] - 1))
    print(
        f"On average the first choice is {statistics.fmean(regrets):.1%} slower than the best, "
        f"and its prediction is {statistics.fmean(errors):.1%} off"
    )


if __name__ == "__main__":
    main()
