"""Small networks that learn what the cost model misses of linear layers and experts on Hopper.

That is mostly how a cluster's shape and the number of CTAs that want each line load L2.
benchmarks/fit_correction.py trains them. Their weights and activations are small integers, whose
sums are exact in any order, so no BLAS or thread count can change a plan.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.footprint import footprint
from qgemm.planner.cost.constants import FITTED
from qgemm.planner.cost.grid import Workload
from qgemm.planner.features import Array
from qgemm.planner.target import Target
from qgemm.values import ceil_div

ACTIVATION_STEPS, WEIGHT_STEPS = 64, 128  # in one unit
_OUTPUT_STEPS = ACTIVATION_STEPS * WEIGHT_STEPS
_UNTHREADED = 2**18  # multiply-adds: for more, OpenBLAS wakes threads, which stall on a busy host
NEAR = 1.35  # times the fastest by the model: a slower config is not worth correcting
_FACTORS = 0.6, 1.5  # the least and the greatest


def network_name(desc: GemmDesc, work: Workload, target: Target, sms: int) -> str | None:
    """Of the network that was trained on such products, if there is one."""
    arithmetic, (a, b) = desc.arithmetic, desc.arithmetic.operands
    in_16_bits = arithmetic.staged_bits == 16 and not arithmetic.promotes
    in_blocks = a.staged.narrow_float and a.scale.along_k and b.scale.height > 1
    is_plain = (in_16_bits or in_blocks) and not any(map(arithmetic.dequantizes, "ab"))
    is_plain &= footprint(desc.program).is_light and desc.storage["a"].order == "row"
    is_sxm = target.arch == FITTED.arch and sms == target.sms == FITTED.sms
    if not (is_plain and is_sxm and all(np.all(x) for x in (work.m, work.n, work.k))):
        return None
    outputs = len(desc.program.outputs)
    if desc.varlen == "m" and work.batches > 1 and outputs <= 2 and not desc.scatter:
        return "experts"
    is_dense = work.batches == 1 and not (desc.varlen or desc.gather)
    return "dense" if is_dense and desc.storage["b"].order == "col" and outputs == 1 else None


class Network(NamedTuple):
    ranges: dict[str, tuple[float, float]]  # of each input in training, which become -1 to 1
    layers: list[tuple[Array, Array]]  # weights (inputs, outputs) and biases

    def encoded(self, given: Mapping[str, Array]) -> Array:
        """A column for each input. What lies outside its range is taken for the nearest end."""
        x = np.empty((len(self.ranges), len(given["log us"])), np.float32)
        for row, (name, (low, high)) in zip(x, self.ranges.items(), strict=True):
            row[:] = np.rint(
                (given[name] - (low + high) / 2) * (2 * ACTIVATION_STEPS / (high - low))
            )
        return x.clip(-ACTIVATION_STEPS, ACTIVATION_STEPS, out=x).T

    def factor(self, given: Mapping[str, Array]) -> Array:
        """Of the true time over the model's."""
        encoded = self.encoded(given)
        count, width = encoded.shape
        rows = _UNTHREADED // max(weights.size for weights, _ in self.layers)
        x = np.zeros((ceil_div(count, rows), rows, width), np.float32)
        x.reshape(-1, width)[:count] = encoded
        for weights, biases in self.layers[:-1]:
            x = x @ (weights / WEIGHT_STEPS)
            x += biases / WEIGHT_STEPS
            np.rint(np.maximum(x, 0, out=x), out=x)
        weights, biases = self.layers[-1]
        tenths = (x.astype(float) @ weights + biases).ravel()[:count] / _OUTPUT_STEPS
        return np.asarray(np.exp(tenths / 10).clip(*_FACTORS))


@cache
def network(name: str) -> Network:
    stored = json.loads(resources.files(__package__).joinpath(f"networks/{name}.json").read_text())
    layers = [(np.array(w, np.float32), np.array(b, np.float32)) for w, b in stored["layers"]]
    return Network(stored["ranges"], layers)
