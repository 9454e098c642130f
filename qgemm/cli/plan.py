"""`qgemm plan`: the dry run."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import qgemm
from qgemm import Plan
from qgemm.cli.product import DescribedProduct, add_pins, add_product
from qgemm.cli.values import add_targets, count, table, targets
from qgemm.planner.plan import candidates

_FACTS: dict[str, Callable[[Plan], object]] = {
    "architecture": lambda plan: plan.arch,
    "tile": lambda plan: "{}x{}x{}".format(*plan.tile),
    "cluster": lambda plan: "{}x{}".format(*plan.cluster),
    "schedule": lambda plan: plan.schedule,
    "scheduler": lambda plan: plan.scheduler,
    "split_k": lambda plan: plan.split_k,
    "stages": lambda plan: plan.stages,
    "smem bytes": lambda plan: f"{plan.smem_bytes:,}",
    "waves": lambda plan: f"{plan.estimate.waves:.2f}",
    "predicted us": lambda plan: f"{plan.predicted_us:.1f}",
    "bound by": lambda plan: plan.bound,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_product(parser)
    add_pins(parser)
    add_targets(parser)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print what Plan.to_json gives, a line for each target")
    add("--html", type=Path, metavar="FILE", help="also write a page that needs no other file")
    add("--candidates", type=count, nargs="?", const=10, metavar="N", help="list the best N plans")
    add("--resources", action="store_true", help="compile, and add registers and spills")
    add("--ptx", action="store_true", help="compile, and print the PTX in place of the plan")
    add("--sass", action="store_true", help="compile, and print the SASS in place of the plan")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    if options.json and (options.candidates or options.resources or options.ptx or options.sass):
        raise qgemm.Error("--json prints nothing else; drop it, or the other output flags")
    product, plans, refusals = DescribedProduct(options), [], {}
    for target in targets(options):
        try:
            plans.append(product.plan(target))
        except (qgemm.PlanError, qgemm.SpecError) as refusal:
            refusals[target] = refusal
    if not plans:
        raise next(iter(refusals.values()))
    if options.html:
        from qgemm.planner.report.page import render

        options.html.write_text(render(*plans), encoding="utf-8")
    if options.json:
        print(*(plan.to_json() for plan in plans), sep="\n")
    else:
        print(*_sections(plans, options, compare=len(plans) + len(refusals) > 1), sep="\n\n")
    for target, reason in refusals.items():
        print(f"qgemm: no plan for {target}: {reason}", file=sys.stderr)


def _sections(plans: list[Plan], options: argparse.Namespace, compare: bool) -> Iterator[str]:
    if not (options.ptx or options.sass):
        yield _side_by_side(plans) if compare else plans[0].explain()
    for plan in plans:
        if options.candidates:
            yield _candidates(plan, options.candidates)
        if options.resources or options.ptx or options.sass:
            yield from _compiled(plan, options)


def _side_by_side(plans: list[Plan]) -> str:
    rows = [[name, *(str(fact(plan)) for plan in plans)] for name, fact in _FACTS.items()]
    return table([["target", *(plan.target.name for plan in plans)], *rows])


def _candidates(plan: Plan, count: int) -> str:
    facts = {name: fact for name, fact in _FACTS.items() if name != "architecture"}
    best = candidates(plan, count)
    listed = any(each.candidate == plan.candidate for each in best)
    rows = [
        ["*" * (each.candidate == plan.candidate), *(str(fact(each)) for fact in facts.values())]
        for each in (best if listed else [*best, plan])
    ]
    return f"Candidates for {plan.target.name}; * marks the plan\n" + table([["", *facts], *rows])


def _compiled(plan: Plan, options: argparse.Namespace) -> Iterator[str]:
    kernel = qgemm.compile(plan)
    if options.resources:
        yield f"Resources on {plan.target.name}\n  {kernel.resources.describe()}"
    if options.ptx:
        yield kernel.ptx
    if options.sass:
        yield kernel.sass
