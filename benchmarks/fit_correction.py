"""Trains one of the cost model's networks on the `random` cases of `sweep.py`. It needs no GPU.

It rewrites the network's file in qgemm/planner/cost/networks, and judges that by the sweeps' other
cases. Run it again after any change to the model.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fit import ABSOLUTE_WEIGHT, Case, is_heavy, read_cases
from torch import Tensor, nn
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import OneCycleLR

from qgemm.planner.config.placement import is_placed
from qgemm.planner.cost import correction, forecast
from qgemm.planner.cost.correction import ACTIVATION_STEPS, NEAR, WEIGHT_STEPS, Network
from qgemm.planner.cost.correction_inputs import inputs
from qgemm.planner.cost.grid import Grid
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.pins import Pins
from qgemm.planner.search import legal_candidates, needs, workload

TEACHERS, TEACHER_WIDTHS, BATCH = 10, (192, 96), 2048
LONGEST_OVERRUN, OVERRUN_SHARE = 0.3, 0.7  # as a logarithm; and of it, what a plan is charged
REVISION_INPUT = 0.3  # small, so that old times still count where there are no new ones
LEARNING_RATE, OUTLIER = 0.008, 0.015
REFINING_SHARE = 0.1  # of a student's rate and steps


class Training(NamedTuple):
    teacher_steps: int  # more would overfit
    input_noise: float  # against overfitting too
    student_widths: tuple[int, ...]
    student_steps: int


TRAININGS = {
    "dense": Training(12_000, 0.01, (192, 80), 80_000),
    "experts": Training(1_800, 0.05, (128, 48), 30_000),
}


def described(case: Case, pool: CostFeatures | None = None) -> tuple[Array, dict[str, Array]]:
    """The model's own times and the network's inputs: of the timed plans, or a pool's best."""
    t = CostFeatures.of(case.candidates) if pool is None else pool
    swizzles = case.swizzles if pool is None else None
    desc, work, target = case.plan.problem.desc, workload(case.plan.problem), case.plan.target
    made = forecast(desc, t, work, target, target.sms, swizzles)
    grid = Grid(desc, t, work, target, target.sms, swizzles)
    us, placed, within = made.modelled_us, case.placed[:, None], np.inf
    if pool is not None:
        placed = is_placed(target, target.sms, t.least_placed_bytes, made.l2_bytes, made.hbm_bytes)
        within = 1.15 * NEAR
    near = us < within * us.min()
    return us[near], inputs(t, grid, work, us, made.parts, made.limits, made.l2_bytes, placed, near)


def encoded(network: Network, given: dict[str, Array]) -> Tensor:
    return torch.from_numpy(network.encoded(given) / ACTIVATION_STEPS)


def flagged(x: Tensor, is_typical: bool, is_current: bool) -> Tensor:
    """A teacher is also told which times it gives: many cases have only rested or old ones."""
    flags = x.new_tensor([is_typical, is_current * REVISION_INPUT])
    return torch.cat([x, flags.expand(len(x), -1)], 1)


def untrained(sizes: list[int], activation: type[nn.Module]) -> nn.Sequential:
    """Its outputs count tenths of a logarithm."""
    layers = [x for pair in pairwise(sizes) for x in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def trained(
    model: nn.Sequential, loss: Callable[[nn.Module], Tensor], steps: int, rate: float, decay: float
) -> nn.Sequential:
    """With AdamW alone, half of the ReLUs would die."""
    hidden = [layer.weight for layer in model[:-1:2]]
    others = [model[-1].weight, *(layer.bias for layer in model[::2])]
    muon = Muon(hidden, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
    adam = AdamW(others, weight_decay=decay, fused=True)
    schedules = [
        OneCycleLR(x, rate, total_steps=steps, cycle_momentum=x is adam) for x in (muon, adam)
    ]
    for _ in range(steps):
        model.zero_grad()
        loss(model).backward()
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.step()
    return model


def teacher(
    seed: int, training: Training, x: Tensor, misses: Tensor, nearness: Tensor
) -> nn.Module:
    """Each has a row for every case. Plans count by how near the best they are.

    It gives a plan's median factor, and its *overrun*: by how much such plans exceed that, on
    average. Those that rely on their loads merging are mostly fast, and now and then far slower.
    """
    torch.manual_seed(seed)

    def loss(model: nn.Module) -> Tensor:
        rows = torch.randint(len(x), (128,))
        near, error = nearness[rows], -misses[rows]
        timed = x[rows][near > 0]  # the rest is padding
        factor, overrun = model(timed + training.input_noise * torch.randn_like(timed)).unbind(1)
        error[near > 0] += factor / 10
        common = (error * near).sum(1, True) / near.sum(1, True)
        error = error - (1 - ABSOLUTE_WEIGHT) * common
        misfit = (torch.hypot(error, torch.tensor(OUTLIER)) * near).sum() / near.sum()
        seen = -10 * error.detach()[near > 0].clamp(-LONGEST_OVERRUN, 0)
        return misfit + nn.functional.mse_loss(overrun, seen) / 10

    model = untrained([x.shape[-1], *TEACHER_WIDTHS, 2], nn.GELU)
    return trained(model, loss, training.teacher_steps, LEARNING_RATE, 0.2)


@torch.no_grad()
def cautious(teachers: list[nn.Module], x: Tensor) -> Tensor:
    """A plan counts as slower if it may overrun, or if they disagree on it."""
    factors, overruns = torch.stack([model(x) for model in teachers]).unbind(-1)
    return factors.mean(0) + factors.std(0) + OVERRUN_SHARE * overruns.mean(0)


def student(
    training: Training,
    pools: list[tuple[Array, Tensor]],
    teachers: list[nn.Module],
    start: Network | None,
) -> nn.Sequential:
    """It meets a plan the more often, the nearer the teachers put it to the best of its pool."""
    torch.manual_seed(0)
    tenths = [cautious(teachers, given) for _, given in pools]
    x, target = torch.cat([given[:, :-2] for _, given in pools]), torch.cat(tenths)
    times = [
        (y / 10).exp() * torch.from_numpy(us) for y, (us, _) in zip(tenths, pools, strict=True)
    ]
    odds = torch.cat([(us.min() / us) ** 16 for us in times])
    share = REFINING_SHARE if start else 1
    steps = round(share * training.student_steps)
    batches = iter(torch.multinomial(odds, steps * BATCH, True).split(BATCH))

    def loss(model: nn.Module) -> Tensor:
        rows = next(batches)
        return nn.functional.smooth_l1_loss(model(x[rows])[:, 0], target[rows], beta=0.1)

    model = untrained([x.shape[-1], *training.student_widths, 1], nn.ReLU)
    if start:
        for layer, (weights, biases) in zip(model[::2], start.layers, strict=True):
            layer.weight.data[:] = torch.from_numpy(weights.T / WEIGHT_STEPS)
            layer.bias.data[:] = torch.from_numpy(biases / WEIGHT_STEPS / ACTIVATION_STEPS)
    return trained(model, loss, steps, share * LEARNING_RATE, 0.01)


def untimed(network: Network, case: Case) -> tuple[Array, Tensor]:
    """The model's times and a teacher's inputs, for all plans that the planner would correct."""
    problem, target = case.plan.problem, case.plan.target
    pool = legal_candidates(problem.desc, target, Pins(), needs(problem, target, Pins()))
    us, given = described(case, pool.features)
    return us, flagged(encoded(network, given), is_heavy(case.plan), is_current=True)


def on_each_card(cases: list[Case]) -> Iterator[Case]:
    """The newest may have been timed on only one. The student is asked about them on all."""
    cards = dict.fromkeys(case.plan.target for case in cases)
    for case in cases:
        for card in cards if case.is_current else [case.plan.target]:
            yield case._replace(plan=replace(case.plan, target=card))


def fit(training: Training, cases: list[Case], start: Network | None) -> Network:
    times, given = zip(*map(described, cases), strict=True)
    ranges = {
        name: (min(float(x[name].min()) for x in given), max(float(x[name].max()) for x in given))
        for name in given[0]
    }
    varied = {name: (round(a, 3), round(b, 3)) for name, (a, b) in ranges.items() if a < b}
    network = Network(start.ranges if start else varied, [])
    rows = []
    for case, modelled, own in zip(cases, times, given, strict=True):
        for is_typical in (False,) if case.throttled_us is None else (False, True):
            us = torch.from_numpy(case.typical_us if is_typical else case.us)
            x = flagged(encoded(network, own), is_typical, case.is_current)
            rows.append((x, (us / torch.from_numpy(modelled)).log(), (us.min() / us) ** 4))
    columns = map(list, zip(*rows, strict=True))
    padded = [nn.utils.rnn.pad_sequence(column, batch_first=True).float() for column in columns]
    teachers = [teacher(seed, training, *padded) for seed in range(TEACHERS)]
    pools = [untimed(network, case) for case in on_each_card(cases)]
    model = student(training, pools, teachers, start)
    for layer in model[::2]:
        weights = layer.weight.T * WEIGHT_STEPS
        biases = layer.bias * WEIGHT_STEPS * ACTIVATION_STEPS
        network.layers.append((weights.detach().round().numpy(), biases.detach().round().numpy()))
    return network


def judge(network: Network, label: str, cases: list[Case]) -> None:
    regrets = []
    for case in cases:
        us, given = described(case)
        choices = us.argmin(), (us * network.factor(given)).argmin()
        regrets.append(case.typical_us[list(choices)] / case.typical_us.min() - 1)
    (before, after), (worst_before, worst) = np.mean(regrets, 0), np.max(regrets, 0)
    print(
        f"{len(cases)} {label}: the fastest plan by the model is {after:.1%} off the best, at "
        f"worst {worst:.1%}; uncorrected {before:.1%} and {worst_before:.1%}"
    )


def network_name(case: Case) -> str | None:
    problem, target = case.plan.problem, case.plan.target
    return correction.network_name(problem.desc, workload(problem), target, target.sms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--network", choices=TRAININGS, default="dense")
    parser.add_argument(
        "--refine", action="store_true", help="start from the stored network, to keep most choices"
    )
    options = parser.parse_args()
    cases = [x for x in read_cases(options.sweeps) if network_name(x) == options.network]
    fitted = [case for case in cases if case.name.startswith("random.")]
    start = correction.network(options.network) if options.refine else None
    network = fit(TRAININGS[options.network], fitted, start)
    layers = [[x.astype(int).tolist() for x in layer] for layer in network.layers]
    stored = json.dumps({"ranges": network.ranges, "layers": layers}, separators=(",", ":"))
    folder = Path(correction.__file__).with_name("networks")
    (folder / f"{options.network}.json").write_text(stored + "\n")
    judge(network, "cases of the fit", fitted)
    if others := [case for case in cases if not case.name.startswith("random.")]:
        judge(network, "other cases", others)


if __name__ == "__main__":
    main()
