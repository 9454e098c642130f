"""`qgemm cache`: shows, clears and fills the cache of kernels."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import qgemm
from qgemm.cli.product import DescribedProduct, add_pins, add_product
from qgemm.cli.values import add_targets, count, table, targets
from qgemm.environment import cache_directory, tuning_file
from qgemm.frontend.call import check_call
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import portfolio_for
from qgemm.planner.token_counts import MOST_TOKENS
from qgemm.runtime import cache, prebuild, tuned
from qgemm.runtime.compiler import PassRecipe, Recipe
from qgemm.runtime.portfolios import remove_portfolios
from qgemm.runtime.warming import check_tokens, kernels_for
from qgemm.serialization.plan import plans_in


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_show)
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("show", help="list the kernels and the tuned products; the default")

    clear = actions.add_parser("clear", help="delete the kernels and the portfolios")
    which = clear.add_mutually_exclusive_group().add_argument
    which("--stale", action="store_true", help="only those that this qgemm cannot use")
    which("--tuning", action="store_true", help="the tuning file instead")
    clear.set_defaults(run=_clear)

    build = actions.add_parser("build", help="compile a product's kernels, or stored plans'")
    build.add_argument("plans", nargs="*", type=Path, metavar="PLAN", help="files of Plan.to_json")
    add_product(build, required=False)
    add_pins(build)
    add_targets(build)
    build.add_argument(
        "--any-tokens", action="store_true", help="the kernels for every m, or for every ragged K"
    )
    build.add_argument("--jobs", type=count, help="processes; by default one for each core")
    build.set_defaults(run=_build)


def _megabytes(entries: list[cache.Entry]) -> str:
    return f"{len(entries)} kernel(s), {sum(entry.nbytes for entry in entries) / 1e6:.2f} MB"


def _show(options: argparse.Namespace) -> None:
    entries = sorted(cache.entries(), key=lambda entry: entry.description)
    print(f"{cache_directory()}: {_megabytes(entries)}")
    for entry in entries:
        if entry.usable:
            print(f"  {entry.path.stem[:8]}  {entry.description}")
    if stale := [entry for entry in entries if not entry.usable]:
        print(f"  of these, {_megabytes(stale)}, are damaged or from another qgemm or DSL")
    winners = tuned.winners()
    print(f"{tuning_file()}: {len(winners)} tuned product(s)")
    rows = [
        ("", x.target, f"{x.m} x {x.n} x {x.k}, {x.batches} batch(es)", f"{us:.1f} us", str(pins))
        for x, (pins, us) in winners.items()
    ]
    if rows:
        print(table(rows, right=[3]))


def _clear(options: argparse.Namespace) -> None:
    if options.tuning:
        tuning_file().unlink(missing_ok=True)
        print(f"Deleted {tuning_file()}")
        return
    entries = [entry for entry in cache.entries() if not (options.stale and entry.usable)]
    for entry in entries:
        cache.remove(entry)
    remove_portfolios(only_stale=options.stale)
    print(f"Deleted {_megabytes(entries)}, from {cache_directory()}")


def _described(options: argparse.Namespace, target: str) -> Iterator[Recipe]:
    product = DescribedProduct(options)
    plan = product.plan(target)
    yield plan.config
    if not options.any_tokens:
        return
    pins = Pins.parse({pin.name: getattr(options, pin.name, None) for pin in fields(Pins)})
    if pins == Pins():  # `warm` takes none
        call = check_call(product.template.spec, product.metas())
        yield from kernels_for([call], plan.target, check_tokens(range(1, MOST_TOKENS + 1)))
    # The whole portfolios serve the counts above those, and pinned products.
    axes = "k" if options.varlen == "k" else "mn" if options.symmetric else "m"
    for tokens in (1, 4097, 4096):  # a single row, or an odd number, can change a layout
        with contextlib.suppress(qgemm.SpecError):
            made = product.plan(target, **dict.fromkeys(axes, tokens))
            yield made.config
            if tokens > 1:
                yield from portfolio_for(made.problem, made.target, pins).configs


def _build(options: argparse.Namespace) -> None:
    sizes = [options.m, options.n, options.k]
    if None in sizes and (sizes != [None] * 3 or not options.plans):
        raise qgemm.Error("name stored plans, or a product with --m, --n and --k")
    wanted: list[Recipe] = [plan.config for path in options.plans for plan in plans_in(path)]
    if None not in sizes:
        wanted += [each for target in targets(options) for each in _described(options, target)]
    wanted = list(dict.fromkeys(wanted))
    before = sum(map(cache.holds, wanted))
    for recipe, failure in prebuild.prebuild(wanted, options.jobs).items():
        name = recipe.name if isinstance(recipe, PassRecipe) else recipe.tiling
        raise qgemm.Error(f"{name} did not compile: {failure.reason}")
    if not all(map(cache.is_saved, wanted)):
        raise qgemm.Error(f"{cache_directory()} cannot be written; set QGEMM_CACHE_DIR")
    print(f"{cache_directory()}: built {len(wanted) - before} kernel(s); {before} were there")
