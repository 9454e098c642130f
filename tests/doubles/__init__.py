"""Runs the Blackwell backends on Hopper, with slow doubles for the instructions that it lacks.

The doubles follow the PTX manual, not qgemm's layouts. They replace only qgemm's own thin wrappers:
everything else is the real kernel, compiled by the DSL for sm_90a.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from qgemm.planner.target import TARGETS
from qgemm.runtime import device, dispatch

STAND_INS = {"sm100": "b200", "sm120": "rtx5090"}


def _forget():
    device.target_of.cache_clear()
    dispatch.forget_launches()


@contextmanager
def hopper_as(arch):
    """Makes this machine's GPU pass for one of `arch`, and gives the target's name."""
    from doubles import tensor_memory, unpacking, warp_mma

    name = STAND_INS[arch]
    target = replace(TARGETS[name], chip="sm_90a", sms=132)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TARGETS, name, target)
        patch.setattr(device, "describe_gpu", lambda *_: target)
        patch.setattr(device, "warn_if_unproven", lambda _: None)
        unpacking.install(patch)
        (tensor_memory if arch == "sm100" else warp_mma).install(patch)
        _forget()
        yield name
    _forget()
