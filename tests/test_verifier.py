"""The sm100 kernels' real PTX under SentryWard, a static verifier of barriers, races and results.

It models neither fences nor a successful cancellation of a launch.
"""

import json
import re
from unittest import mock

import pytest
import sentryward
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.backends.common import skeleton
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.smem import swizzle_bits
from qgemm.backends.common.tma import tensor_map_configs
from qgemm.frontend.call import check_call
from qgemm.lowering.problem import build_problem
from qgemm.planner.config.signature import pointer_names
from qgemm.runtime.compiler import compile_recipe

REFERENCE = "def reference(a, b):\n    return a @ b.T\n"


def ptx_with_every_parameter(config):
    """DSL 4.9 drops those that a kernel does not use, so an empty statement takes each."""

    def using_all(arguments, maps, original=skeleton.Context):
        _, values, table = made.call_args.args
        for value in (*values, *table):
            assemble("", [], value)
        return original(arguments, maps)

    with (
        mock.patch.object(skeleton, "Arguments", wraps=skeleton.Arguments) as made,
        mock.patch.object(skeleton, "Context", using_all),
    ):
        return compile_recipe(config).ptx.decode()


def describe_launch(plan, tensors, ptx):
    """The kernel's parameters: pointers, the table of sizes, and each tensor map with its shape."""
    config = plan.config
    placed = build_problem(
        check_call(plan.problem.spec, tensors), plan.arch, plan.problem.desc.transposed_operands
    )[1]
    views = {place.storage.name: place.view for place in placed}
    pointers = pointer_names(config)
    sizes = plan.sizes._replace(prefetched_stages=0)  # the verifier knows no prefetch to L2
    table = [*sizes, *(entry for view in views.values() for entry in view)]
    maps, numbers = [], re.findall(r"_param_(\d+)\[128\]", ptx)
    for number, route in zip(numbers, tensor_map_configs(config), strict=True):
        length, lines, stride = views[route.tensor].lines(config.desc.storage[route.tensor].order)
        maps.append(
            {
                "parameter": int(number),
                "object": route.tensor,
                "element_type": "bf16",
                "global_shape": [length, lines],
                "global_strides_bytes": [2 * stride],
                "box_shape": [route.box.length, route.box.lines],
                "element_strides": [1, 1],
                "swizzle": f"{route.box.pitch}B" if swizzle_bits(route.box) else "none",
                "interleave": "none",
                "oob_fill": "zero",
            }
        )
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": [plan.clusters * config.cluster_size, 1, 1],
            "block_dim": [config.threads, 1, 1],
            "cluster_dim": [config.cluster_size, 1, 1],
            "dynamic_shared_bytes": plan.smem_bytes,
        },
        "declarations": [
            {"parameter": i, "type": "pointer", "object": name} for i, name in enumerate(pointers)
        ],
        "arguments": [
            {"parameter": i, "type": "u64", "value": x} for i, x in enumerate(table, len(pointers))
        ],
        "tma_descriptors": maps,
    }


def binding(m, n, k):
    """Ties the reference's arguments and result to the kernel's tensors."""
    shapes, strides = {"a": [m, k], "b": [n, k]}, [2 * k, 2]
    sides, result = {}, {"kind": "dense_tensor", "shape": [m, n], "element_bytes": 2}
    for side, spell in (("left", str), ("right", lambda name: f"6:global{len(name)}:{name}")):
        layout = {"source_strides_bytes": strides, "element_bytes": 2}
        sides[f"{side}_inputs"] = {
            "allocations": {spell(name): name for name in shapes},
            "layouts": {spell(name): layout | {"shape": shape} for name, shape in shapes.items()},
        }
        result |= {f"{side}_allocation": spell("out[0]"), f"{side}_offset": 0}
        result[f"{side}_strides_bytes"] = [2 * n, 2]
    arguments = [{"name": name, "allocation": name, "dtype": "bfloat16"} for name in shapes]
    return sides | {"outputs": result, "reference": {"arguments": arguments}}


def verify(folder, m, n, k, edit=str, compare=False, **pins):
    tensors = {"a": meta(m, k), "b": meta(n, k).mT}
    plan = qgemm.plan(Spec(), tensors, "b200", split_k=1, stages=2, **pins)
    ptx = ptx_with_every_parameter(plan.config)
    files = {"k.ptx": edit(ptx), "input.json": json.dumps(describe_launch(plan, tensors, ptx))}
    options = {}
    if compare:
        files |= {"reference.py": REFERENCE, "reference_binding.json": json.dumps(binding(m, n, k))}
        options["reference"] = folder / "reference.py"
    for name, text in files.items():
        (folder / name).write_text(text)
    return sentryward.verify(
        folder / "k.ptx", input=folder / "input.json", timeout_seconds=300, **options
    )


def test_one_cta_equals_its_product(tmp_path):
    found = verify(tmp_path, 128, 32, 128, compare=True, tile=(128, 32), cluster=(1, 1))
    assert found["result"] == "verified", found["diagnostics"]


# Three tiles of three stages take both rings round more than once.
MANY_TILES = {"m": 128, "n": 96, "k": 192, "tile": (128, 32), "cluster": (1, 1), "max_sms": 1}
PAIRS = {"m": 256, "tile": (256, 32), "cluster": (2, 1), "max_sms": 2}


@pytest.mark.parametrize(
    "case",
    [MANY_TILES, MANY_TILES | PAIRS, MANY_TILES | {"n": 32, "max_sms": None, "scheduler": "clc"}],
    ids=["one CTA", "a pair", "launch control"],
)
@pytest.mark.sampled(1)
def test_kernels_are_free_of_races(tmp_path, case):
    found = verify(tmp_path, **case)
    assert found["result"] == "race_free", found["diagnostics"]


@pytest.mark.sampled(0)
def test_a_load_that_is_not_waited_for_is_found(tmp_path):
    found = verify(tmp_path, **MANY_TILES, edit=lambda ptx: re.sub(r"tcgen05\.wait::ld.*", "", ptx))
    assert found["result"] == "potential_race", found["diagnostics"]
