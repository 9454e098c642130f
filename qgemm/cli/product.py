"""The flags that describe a product and its pins."""

import argparse
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import qgemm
from qgemm.cli.epilogue import DTYPES, read_arguments, read_epilogue, read_prologue
from qgemm.cli.values import count, pair, size
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import NARROW, UNSIGNED, find_element
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS
from qgemm.planner.config.kernel import SCHEDULERS, SCHEDULES
from qgemm.planner.pins import TILED_SCALES, Pins
from qgemm.testing.template import ProductTemplate, Sizes, meta_outputs, meta_tensors

_NARROW = [x.alias or x.name for x in sorted(NARROW, key=lambda x: x.packed)]
_ELEMENTS = ("bf16", "fp16", "fp32", *_NARROW, *(x.name for x in UNSIGNED))
_LAYOUTS = ("row", "col")
_SPEC_FLAGS = (
    "a_layout", "b_layout", "out_layout", "varlen", "gather", "scatter", "a_scale", "b_scale",
    "scale_layout", "symmetric", "batch_invariant", "constant_b",
)  # fmt: skip
_EXTRAS = ("batch_order", "global_scales", "group_scales", "shared_b")


def add_product(parser: argparse.ArgumentParser, required: bool = True) -> None:
    add = parser.add_argument_group("sizes").add_argument
    add("--m", type=size, required=required, help="in all for --varlen m; the capacity for masked")
    add("--n", type=size, required=required)
    add("--k", type=size, required=required, help="in all for --varlen k")
    add("--batch", "--groups", type=size, dest="groups", help="the number of batches or groups")
    add("--tokens", type=size, help="the rows that gather reads from or scatter writes to")
    add("--expected-rows", type=size, help="of a masked group")

    add = parser.add_argument_group("spec").add_argument
    add("--dtype", choices=_ELEMENTS, default="bf16", help="of both operands")
    for name, usual, ragged in (("a", "row", "col"), ("b", "col", "row")):
        add(f"--{name}-dtype", choices=_ELEMENTS)
        add(f"--{name}-scale", choices=tuple(SCALE_KINDS))
        add(f"--{name}-prologue", metavar="NAME", help="module:function or file.py:function")
        add(f"--{name}-layout", choices=_LAYOUTS, help=f"default: {usual}; {ragged} for --varlen k")
    add("--scale-layout", choices=("plain", "blocked"), default="plain")
    add("--out-dtype", choices=DTYPES)
    add("--out-layout", choices=_LAYOUTS, default="row")
    add("--varlen", choices=("m", "k", "masked"))
    for flag in ("--gather", "--scatter", "--symmetric", "--batch-invariant", "--constant-b"):
        add(flag, action="store_true")
    add(
        "--epilogue",
        default="linear",
        metavar="NAME",
        help=f"module:function, file.py:function, or one of {', '.join(qgemm.epilogues.__all__)}",
    )
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="an argument of a function: halves=True, bias, or c:fp32:col",
    )

    add = parser.add_argument_group("tensors").add_argument
    add("--offsets", choices=("offs", "cu_seqlens"), default="offs")
    add("--index-dtype", choices=dtypes.INDICES, default="int32")
    add("--with-out", action="store_true", help="the caller passes out")
    add("--batch-order", action="store_true", help="the caller passes batch_order")
    add("--shared-b", action="store_true", help="one b serves every dense batch")
    add("--global-scales", action="store_true", help="NVFP4 operands have their global scales")
    add("--group-scales", action="store_true", help="b has a tensor or global scale for each group")


def add_pins(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pins").add_argument
    add("--tile", type=pair, metavar="MxN")
    add("--cluster", type=pair, metavar="MxN")
    add("--schedule", choices=SCHEDULES)
    add("--swap-ab", action=argparse.BooleanOptionalAction)
    add("--scheduler", choices=SCHEDULERS)
    add(
        "--split-k", type=lambda text: text if text == "stream" else count(text), metavar="N|stream"
    )
    add("--tiled-scales", choices=TILED_SCALES)
    for pin in ("--stages", "--swizzle", "--max-sms", "--cluster-k"):
        add(pin, type=count)


def _read_template(options: argparse.Namespace) -> ProductTemplate:
    a, b = (
        DTYPES.get(name) or str(find_element(name))
        for name in (options.a_dtype or options.dtype, options.b_dtype or options.dtype)
    )
    out_dtype = options.out_dtype and dtypes.from_name(DTYPES[options.out_dtype])
    epilogue = read_epilogue(options.epilogue)
    flags = {name: getattr(options, name) for name in _SPEC_FLAGS}
    flags |= {key: read_prologue(getattr(options, key)) for key in ("a_prologue", "b_prologue")}
    template = ProductTemplate.of(a, b, **flags, out_dtype=out_dtype, epilogue=epilogue)
    arguments = read_arguments(options.arg, template)
    if options.expected_rows is not None:
        arguments["expected_rows"] = options.expected_rows
    extras = {options.offsets, *(extra for extra in _EXTRAS if getattr(options, extra))}
    return replace(
        template,
        arguments=arguments,
        index_dtype=dtypes.from_name(options.index_dtype),
        extras=frozenset(extras),
    )


class DescribedProduct:
    """What the flags describe. `sizes` replaces some of theirs."""

    def __init__(self, options: argparse.Namespace) -> None:
        if options.varlen and options.groups is None:
            raise qgemm.SpecError(f"--varlen {options.varlen} needs --groups")
        self.sizes = Sizes(*(getattr(options, name) for name in Sizes._fields))
        self.template, self._with_out = _read_template(options), options.with_out
        self._pins = {field.name: getattr(options, field.name, None) for field in fields(Pins)}

    def metas(self, **sizes: int) -> Mapping[str, Any]:
        tensors = meta_tensors(self.template, self.sizes._replace(**sizes))
        if self._with_out and "out" not in tensors:
            tensors["out"] = meta_outputs(self.template.spec, tensors, None)
        return tensors

    def plan(self, target: str, **sizes: int) -> qgemm.Plan:
        return qgemm.plan(self.template.spec, self.metas(**sizes), target, **self._pins)
