"""A plan in words."""

import math
from collections.abc import Iterator, Sequence

from qgemm.frontend.ir.program import output_name
from qgemm.lowering.blocks import blocks_beyond_tiles
from qgemm.planner.arch.sm100 import COLUMNS
from qgemm.planner.config.footprint import footprint
from qgemm.planner.config.kernel import STRIP_ROWS
from qgemm.planner.config.placement import stripe_width
from qgemm.planner.cost import copy_us
from qgemm.planner.cost.cycles import BOUNDS
from qgemm.planner.plan import Estimate, Plan, candidates
from qgemm.planner.portfolio import kernel_budget
from qgemm.planner.report.remedies import remedy

_RUNNERS_UP = 5
_TRANSPORTS = {"tma": "TMA", "threads": "threads"}
_ORDERS = {"row": "row-major", "col": "column-major", "strided": "strided"}


def explain(plan: Plan) -> str:
    """The choice, its resources, its forecast, and why the others lost."""
    sections = {
        "Product": _product(plan),
        f"Plan for {plan.target.name} ({plan.arch})": _tiling(plan),
        "Warp roles": _roles(plan),
        "Shared memory": _shared_memory(plan),
        "Tensor memory": _tmem(plan),
        "Epilogue": _epilogue(plan),
        "Copies": list(_copies(plan)),
        "Predicted time": _forecast(plan),
        "Runners-up": _runners_up(plan),
    }
    return "\n\n".join(
        "\n  ".join((title, *lines)) for title, lines in sections.items() if lines
    )  # fmt: skip


def aligned_lines(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _product(plan: Plan) -> list[str]:
    problem, desc = plan.problem, plan.problem.desc
    facts = [f"m = {problem.m}, n = {problem.n}, k = {problem.k}"]
    if desc.varlen:
        facts.append(f"varlen={desc.varlen!r} with {problem.batches} groups")
    elif problem.batches != 1:
        facts.append(f"{problem.batches} batches")
    facts += [flag for flag in ("gather", "scatter", "symmetric") if getattr(desc, flag)]
    operands = (
        f"{x.name}: {x.element}, {_ORDERS[desc.storage[x.name].order]}"
        + f", {x.scale} scales" * bool(x.scale)
        for x in desc.arithmetic.operands
    )
    return [", ".join(facts), "; ".join(operands), desc.arithmetic.describe()]


def _tiling(plan: Plan) -> list[str]:
    along_k = f" x {plan.cluster_k} along K" * (plan.cluster_k > 1)
    extra = plan.config.extra_stages * plan.sizes.is_one_wave
    ctas, stripe = plan.clusters * plan.config.cluster_size, stripe_width(plan.config)
    stripes = f", in stripes of {stripe}" * (stripe > 1)
    rows = [
        ("tile", "{} x {} x {}".format(*plan.tile) + ", on a pair of CTAs" * plan.config.paired),
        ("cluster", "{} x {}".format(*plan.cluster) + along_k),
        ("schedule", str(plan.tiling.layout)),
        ("stages", str(plan.stages) + f", and {extra} over the output slots" * bool(extra)),
        ("scheduler", f"{plan.scheduler}, {ctas} CTAs" + ", placed by GPC" * plan.is_placed),
        ("split K", _split(plan)),
        ("swizzle", f"serpentine bands of {plan.swizzle}{stripes}"),
    ]
    if plan.sizes.load_interval:
        rows.append(("loads", f"paced, a stage every {plan.sizes.load_interval} cycles"))
    if plan.sizes.constant_b:
        rows.append(("constant b", "loads before the previous kernel ends"))
    return aligned_lines([*rows, ("pinned", str(plan.pins))] if str(plan.pins) else rows)


def _split(plan: Plan) -> str:
    split = plan.split
    if plan.cluster_k > 1:
        return f"{plan.cluster_k} parts; summed in a fixed order, through distributed shared memory"
    if not split.shares:
        return "no"
    if plan.problem.desc.varlen == "k":
        how = f"a part for every {split.share} stage(s) of a group, up to {split.pitch}"
    elif split.streams:
        how = f"{plan.tile_limit - split.whole_tiles} tiles streamed in {split.shares} equal shares"
    else:
        how = f"{plan.tile_limit - split.whole_tiles} tiles in {split.pitch} parts each"
    return f"{how}; summed in a fixed order, through {plan.workspace_bytes:,} bytes"


def _roles(plan: Plan) -> list[str]:
    rows = [("warps", "role", "registers", "duty")]
    for role in plan.roles:
        last = role.first_warp + role.warps - 1
        warps = f"{role.first_warp}-{last}" if role.warps > 1 else str(last)
        rows.append((warps, role.name, str(role.registers), role.duty))
    return aligned_lines(rows, right=[2])


def _shared_memory(plan: Plan) -> list[str]:
    rows = [(r.name, f"{r.offset:,}", f"{r.nbytes:,}") for r in plan.config.regions]
    lines = aligned_lines([("region", "offset", "bytes"), *rows], right=[1, 2])
    return [*lines, f"total {plan.smem_bytes:,} of {plan.target.smem_bytes:,} bytes"]


def _tmem(plan: Plan) -> list[str]:
    rows = [(r.name, str(r.offset), str(r.nbytes)) for r in plan.config.tmem]
    lines = aligned_lines([("region", "first column", "columns"), *rows], right=[1, 2])
    used = max((region.offset + region.nbytes for region in plan.config.tmem), default=0)
    return [*lines, f"total {used} of {COLUMNS} columns"] if rows else []


def _epilogue(plan: Plan) -> list[str]:
    config, desc = plan.config, plan.problem.desc
    staging, epi_tile, program = config.staging, config.staging.epi_tiles[0], desc.program
    lines = [
        f"{plan.problem.spec.epilogue.name}: {len(program.nodes)} IR nodes, about "
        f"{footprint(program).cycles:g} cycles an element, {config.registers_needed} of "
        f"{config.role['consumer'].registers} registers with the accumulator",
        f"sub-tile {STRIP_ROWS} x {epi_tile.width} a warp, in {staging.buffers} buffer(s)",
    ]
    if config.column_shares > 1:
        lines.append(f"{config.column_shares} warps take {config.epilogue_width} columns each")
    if desc.has_second_product:
        lines.append("a2 @ b2: added first, by warp MMA on fragments that threads load")
    loaded = {transfer.name for transfer in epi_tile.loads}
    for name, node in program.arguments.items():
        if node.op == "tile":
            lines.append(f"{name}: loaded by {'TMA' if name in loaded else 'threads'}")
    for transfer in epi_tile.stores:
        storage, by = (
            desc.storage[transfer.name],
            _TRANSPORTS[transfer.transport],
        )
        what = (
            "its mirror image"
            if transfer.mirrored
            else f"{storage.dtype}, {_ORDERS[storage.order]}"
        )
        lines.append(f"{transfer.name}: {what}, stored by {by}")
    for position, output in enumerate(program.outputs):
        if how := output.quantized:
            lines.append(
                f"{output_name(position)}: {how.quantizer.kind} {how.part} along axis {how.axis}, "
                "stored by threads"
            )
        if output.k:
            lines.append(
                f"{output_name(position)}: topk; each tile leaves its values and their largest, "
                f"and a second, small kernel reads the best {output.k} tiles of each row"
            )
        elif output.reduction:
            lines.append(
                f"{output_name(position)}: {output.reduction} over axis {output.axis}; a second, "
                "small kernel merges the tiles' partial results in a fixed order"
            )
    return [*lines, *_kept(plan)]


def _kept(plan: Plan) -> Iterator[str]:
    """What holds the rows and blocks whose reductions the epilogue goes on using."""
    program, across = plan.problem.program, plan.cluster[1]
    beyond = blocks_beyond_tiles(program, plan.problem.n)
    for index in program.kept:
        node = program.nodes[index]
        if block := node.reduced_block:
            holder = "a second pass" if index in beyond else "a tile"
            yield f"{node.reduction} of each {block} columns: {holder} holds the block"
        else:
            holder = "a second pass" if plan.passes else "a cluster" if across > 1 else "a tile"
            yield f"{node.reduction} of each row: {holder} holds the row"
    for number, later in enumerate(plan.passes, 2):
        desc = later.problem.desc
        reads = [
            f"{name} ({desc.storage[name].dtype})"
            for name, node in desc.program.arguments.items()
            if node.op == "tile"
        ]
        yield f"pass {number}: {later.predicted_us:.1f} us, reads {', '.join(reads) or 'no matrix'}"


def _copies(plan: Plan) -> Iterator[str]:
    for copy in plan.problem.copies:
        us = copy_us(copy, plan.problem.desc, plan.target)
        yield f"copy of {copy.name} ({copy.nbytes:,} bytes): {copy.reason}"
        yield f"  at least {us:.1f} us; to avoid it, {remedy(copy)}"


def _forecast(plan: Plan) -> list[str]:
    estimate, target = plan.estimate, plan.target
    limits = [
        (name, f"{us:.1f} us") for name, us in zip(BOUNDS, estimate.limits, strict=True) if us
    ]
    parts = f"{estimate.us:.1f} us for the kernel, and {plan.copies_us:.1f} us for copies"
    corrected = f"the model gives {estimate.modelled_us:.1f} us, before its learned correction"
    return [
        f"{plan.predicted_us:.1f} us, bound by {plan.bound}",
        *[parts] * bool(plan.problem.copies),
        *[corrected] * (estimate.us != estimate.modelled_us),
        f"on {target.sms} SMs at {target.cycles_per_us:.0f} MHz, with {target.l2_bytes >> 20} MiB "
        f"of L2 and {target.hbm_bytes_per_us / 1e6:.2f} TB/s",
        f"{estimate.tiles:,} tiles on {estimate.clusters} clusters: {estimate.waves:.2f} waves",
        *aligned_lines(limits, right=[1]),
        *["from data sheets and Hopper's constants; nothing was timed"] * (plan.arch != "sm90"),
    ]


def _fill(estimate: Estimate) -> float:
    return estimate.waves / math.ceil(estimate.waves) if estimate.waves else 1.0


def _why_it_lost(other: Estimate, chosen: Estimate, budget: int) -> str:
    if other.us < chosen.us:
        return (
            f"not worth one of the {budget} kernels that serve every token count; pin it to use it"
        )
    if other.parts != 1 and chosen.parts == 1:
        return "splitting K costs more than it saves"
    if other.parts == 1 and _fill(other) < (_fill(chosen) if chosen.parts == 1 else 1) - 0.02:
        return f"fills only {_fill(other):.0%} of its waves"
    if other.bound != chosen.bound:
        return f"bound by {other.bound}"
    if max(other.limits) > 1.01 * max(chosen.limits):
        return f"keeps {other.bound} busy for longer"
    if other.l2_bytes > 1.01 * chosen.l2_bytes:
        return f"reads {other.l2_bytes / chosen.l2_bytes - 1:.0%} more from L2"
    if other.hbm_bytes > 1.01 * chosen.hbm_bytes:
        return f"reads {other.hbm_bytes / chosen.hbm_bytes - 1:.0%} more from HBM"
    return "hides less of its latency and epilogue" if other.us > chosen.us else "a tie"


def _runners_up(plan: Plan) -> list[str]:
    budget = kernel_budget(plan.problem.desc)
    rows = [
        (
            str(other.tiling),
            f"{other.predicted_us:.1f} us",
            _why_it_lost(other.estimate, plan.estimate, budget),
        )
        for other in candidates(plan, _RUNNERS_UP + 1)
        if other.candidate != plan.candidate
    ]
    return aligned_lines(rows[:_RUNNERS_UP], right=[1]) if rows else []
