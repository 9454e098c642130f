"""Draws the kernel of a fuzzer's seed: its spec, strides, epilogue and pins."""

import contextlib
import random
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

import qgemm
from qgemm import epilogues
from qgemm.frontend.call import INDEX_KEYS
from qgemm.frontend.formats.elements import NARROW, UNSIGNED
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS, scale_kind
from qgemm.frontend.ir.program import output_name
from qgemm.planner.config.kernel import SCHEDULERS
from qgemm.planner.plan import candidates
from qgemm.testing import prologues
from qgemm.testing.cases import USUAL, Subject
from qgemm.testing.epilogues import noisy, requantized, shuffled, with_entropy
from qgemm.testing.families import BF16, E4M3, E5M2, EVERY_PLAN, FP16, FP32, height_class, settled
from qgemm.testing.layouts import Style
from qgemm.testing.reductions import normed, ranked
from qgemm.testing.template import ProductTemplate, Sizes, Wanted

_FP32_SCALES = [x.name for x in SCALE_KINDS.values() if not x.micro]
_MICROSCALED = [(e.name, x.name) for x in SCALE_KINDS.values() if x.micro for e in x.elements]
_CLUSTERS = ((1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (2, 2))
_LARGE_CLUSTERS = ((4, 1), (1, 4), (4, 2), (2, 4), (8, 1), (1, 8))
_EXTRAS = ("offs", "batch_order", "global_scales", "group_scales", "shared_b")
_QUANTIZERS = (("1x128", E4M3), ("mx", E5M2), ("mx", "e2m3"), ("mx", "e2m1"), ("nvfp4", "e2m1"))
_LINEAR_SHARE = 0.1  # of products that are a plain layer's, since some tiles serve only those
_TRIES = 1000


def draw_subject(seed: int, target: str) -> Subject:
    rng = random.Random(seed)
    for _ in range(_TRIES):
        with contextlib.suppress(qgemm.SpecError, qgemm.PlanError):  # not all features combine
            return _with_pins(rng, _product(rng, f"kernel {seed}", target))
    raise qgemm.PlanError(f"the planner refused {_TRIES} products in a row")


def _operands(rng: random.Random) -> dict[str, Any]:
    half, fp8 = rng.choice([BF16, BF16, FP16]), rng.choices([E4M3, E4M3, E5M2], k=2)
    scales: list[Any] = rng.choices([None, *_FP32_SCALES, "1x128"], k=2)
    microscaled: list[Any] = [rng.choice(_MICROSCALED) for _ in "ab"]
    narrow_weight: Any = rng.choice([microscaled[1], (rng.choice(NARROW).name, scales[1])])
    pairings: list[Any] = [
        *[[(half, None)] * 2] * 9,
        *[list(zip(fp8, scales, strict=True))] * 3,
        *[microscaled] * 2,
        *[[(half, None), narrow_weight]] * 2,
        [(half, None), ("e2m1_fragments", rng.choice(["mx", "nvfp4"]))],
        [("e2m1", "nvfp4")] * 2,
        [(fp8[0], scales[0]), microscaled[1]],
        [("int8", scale) for scale in rng.choice([scales, [None, None]])],
        [(wide := rng.choice([half, FP32, FP32]), scales[0]), (wide, scales[1])],
    ]
    (a, a_scale), (b, b_scale) = rng.choice(pairings)
    blocked = any(scale_kind(x).micro for x in (a_scale, b_scale)) and rng.random() < 0.4
    layout = "blocked" if blocked else "plain"
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "scale_layout": layout}


def _epilogue(rng: random.Random) -> tuple[Any, dict[str, Any]]:
    def tensor() -> Wanted:
        dtype, layout = rng.choice([BF16, FP16, FP32]), rng.choice(["row", "row", "row", "col"])
        return Wanted(dtype, layout, per_group=rng.random() < 0.5)

    def some(**optional: Any) -> dict[str, Any]:
        return {name: value for name, value in optional.items() if rng.random() < 0.5}

    def named(*names: str, suffix: str = "") -> Any:
        return getattr(epilogues, rng.choice(names) + suffix)

    scalar, labels = rng.choice([0.75, Wanted(FP32)]), Wanted(rng.choice(["int32", "int64"]))
    linear = epilogues.linear, some(alpha=scalar, beta=-0.5, c=tensor(), bias=tensor())
    floats = ("tile", "other_tile", "bias", "other_bias", "gain", "table")
    mixed = {name: tensor() for name in floats} | {"label": labels, "shift": scalar}
    activations = ("relu", "squared_relu", "gelu", "gelu_tanh", "silu")
    gates = ("swiglu", "geglu", "reglu", "clamped_swiglu")
    kept = some(bias=tensor(), keep_preactivation=True)
    halves, saved = some(halves=True), {"preactivation": tensor()}
    angles = {"cos": tensor(), "sin": tensor(), "head_dim": 32, "positions": labels}
    kind, element = rng.choice(_QUANTIZERS)
    quantizing = {"kind": kind, "element": element, "axis": rng.randint(0, 1)}
    quantizing["layout"] = rng.choice(["plain", "blocked"]) if SCALE_KINDS[kind].micro else "plain"
    return rng.choice(
        [
            *[linear] * 6,
            *[(shuffled, mixed | {"seed": rng.getrandbits(16)})] * 5,
            *[(named(*gates), kept | halves)] * 2,
            *[(requantized, quantizing | {"gated": rng.random() < 0.5})] * 2,
            (noisy, {"seed": rng.choice([rng.getrandbits(64) - 2**63, Wanted("int64")])}),
            *[(normed, {"seed": rng.getrandbits(16), "tile": tensor(), "bias": tensor()})] * 3,
            *[(ranked, {"seed": rng.getrandbits(16), "tile": tensor(), "label": labels})] * 2,
            (with_entropy, {"bias": tensor()}),
            (named(*activations), kept),
            (named(*activations, suffix="_backward"), saved),
            (named(*gates, suffix="_backward"), saved | halves),
            (epilogues.rotary, angles | halves),
            (epilogues.cross_entropy, {"target": labels} | some(bias=tensor())),
        ]
    )


def _with_a_prologue(
    rng: random.Random, operands: dict[str, Any], arguments: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    prologue = rng.choice([*prologues.ARGUMENTS])
    name = rng.choice("ab") if prologue is prologues.modulated else "b"
    if prologue is not prologues.modulated:
        operands = operands | {"b": rng.choice(UNSIGNED).name, "b_scale": None}
    if prologue is prologues.symmetric_codes and rng.random() < 0.7:  # W4A8
        a, a_scale = rng.choice([E4M3, "int8"]), rng.choice(["channel", "1x128"])
        operands |= {"a": a, "a_scale": a_scale, "b": "u4_fragments", "scale_layout": "plain"}
    return operands | {f"{name}_prologue": prologue}, arguments | prologues.ARGUMENTS[prologue]


def _template(rng: random.Random) -> ProductTemplate:
    operands, (epilogue, arguments) = _operands(rng), _epilogue(rng)
    if rng.random() < 0.15:
        operands, arguments = _with_a_prologue(rng, operands, arguments)
    flags = {"gather": 0.35, "scatter": 0.25, "symmetric": 0.25, "batch_invariant": 0.1}
    fields: dict[str, Any] = {name: rng.random() < share for name, share in flags.items()}
    fields |= {f"{name}_layout": rng.choice([None, None, "row", "col"]) for name in "ab"}
    fields |= {
        "varlen": rng.choice([None, None, "m", "m", "k", "k", "masked", "masked"]),
        "out_layout": rng.choice(["row", "row", "row", "col"]),
        "out_dtype": rng.choice([None, None, torch.float32, torch.float16]),
    }
    if rng.random() < _LINEAR_SHARE:
        fields |= dict.fromkeys(flags, False) | {"varlen": None, "a_layout": None}
    template = ProductTemplate.of(**operands, **fields, epilogue=epilogue, arguments=arguments)
    if template.sums_integers:  # its sums are too large for the other epilogues
        exact = rng.choice([{}, {"bias": Wanted("int32"), "c": Wanted("int32")}])
        fields["out_dtype"] = None
        template = ProductTemplate.of(**operands, **fields, arguments=exact)
    return replace(
        template,
        index_dtype=rng.choice([torch.int32, torch.int64]),
        extras=frozenset(extra for extra in _EXTRAS if rng.random() < 0.35),
    )


def _styles(rng: random.Random, template: ProductTemplate) -> dict[str, Style]:
    padded: tuple[Style, ...] = ("padded",)
    usual: tuple[Style, ...] = (*padded * 7, "unaligned", "strided")
    choices: dict[str, tuple[Style, ...]] = {
        **dict.fromkeys(["a", *INDEX_KEYS, *map(output_name, range(3))], usual),
        **dict.fromkeys(["a_scale", "b_scale"], (*usual[4:], "compact", "transposed")),
        **dict.fromkeys(["b", *template.arguments], (*usual, "expanded")),
    }
    return {name: rng.choice(styles) for name, styles in choices.items()}


def _product(rng: random.Random, name: str, target: str) -> Subject:
    template = _template(rng)
    spec, styles = template.spec, _styles(rng, template)
    packed = any(template.element(name).packed for name in "ab")
    layouts = {spec.out_layout, *(getattr(v, "layout", "") for v in template.arguments.values())}
    by_columns = "col" in layouts or template.arguments.get("axis") == 0
    steps = (
        rng.choice([1, 8, 8]) if by_columns else 1,
        rng.choice([1, 2, 4, 16, 16, 32, 32, 64, 128]),
        max(rng.choice([4, 4, 128]), template.element("b").run) if packed else rng.choice([1, 16]),
    )
    # Odd multiples, so that most other multiples have the same kernel.
    m, n, k = ((most // 2 // step | 1) * step for most, step in zip(USUAL, steps, strict=False))
    if spec.epilogue is normed and rng.random() < 0.5:  # so that a tile can hold a row
        n = 128
    groups = 3 if spec.varlen or rng.random() < 0.4 else None
    sizes = Sizes(n if spec.symmetric else m, n, k, groups)
    outputs = "given" if spec.scatter or rng.random() < 0.7 else "allocated"
    if spec.epilogue is requantized:
        outputs = "allocated"
    elif "c" in template.arguments and styles["c"] != "expanded" and not spec.scatter:
        outputs = rng.choice([outputs, "in place"])
    if outputs == "in place":
        template = replace(template, spec=replace(spec, out_dtype=None))
    return Subject(name, template, target, sizes, {}, steps, styles, outputs)


def _with_pins(rng: random.Random, subject: Subject) -> Subject:
    """Each schedule is as likely as another, and then each kind of height, whatever its widths."""
    usual: dict[str, Any] = {
        "cluster": _CLUSTERS * 5 + _LARGE_CLUSTERS,
        "scheduler": SCHEDULERS,
        "split_k": (1, 1, 1, 1, 2, 3, "stream"),
    }
    within_cluster = {"cluster": ((1, 1),) * 3 + _CLUSTERS, "cluster_k": (2, 2, *range(2, 9))}
    for _ in range(8):
        wishes = within_cluster if rng.random() < 0.2 else usual
        wished = subject.pinned(**{pin: rng.choice(values) for pin, values in wishes.items()})
        with contextlib.suppress(qgemm.PlanError):
            # Sorted, so that a seed's kernel does not follow the cost model's constants.
            plans = sorted(candidates(wished.plan, EVERY_PLAN), key=lambda p: (p.tile, p.stages))
            for trait in (attrgetter("schedule"), height_class):
                drawn = rng.choice(sorted(set(map(trait, plans))))
                plans = [plan for plan in plans if trait(plan) == drawn]
            pins = rng.choice(plans).decisions
            if rng.random() < 0.3:
                pins["stages"] = rng.randint(min(2, pins["stages"]), min(4, pins["stages"]))
            return settled(replace(subject, pins=pins))
    raise qgemm.PlanError("none of the drawn pins fits this product")
