"""Other cards, other hosts, and other builds of the DSL."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness import meta

import qgemm
from qgemm.frontend.call import check_call
from qgemm.planner.pins import Pins
from qgemm.planner.plan import make_plan
from qgemm.planner.target import TARGETS
from qgemm.runtime import cache, compiler, device, planning, problems

SQUARE = {"a": meta(4096, 4096), "b": meta(4096, 4096)}


def describe(name, capability, sms, gib, l2_mib, mhz, memory_mhz, bus_bits):
    smem = 232_448 if capability == (9, 0) else 101_376
    figures = device.Figures(smem, l2_mib << 20, mhz * 1000, memory_mhz * 1000, bus_bits)
    return device.describe_gpu(f"NVIDIA {name}", capability, sms, gib << 30, figures)


def test_the_measured_cards_keep_their_targets():
    assert describe("H100 80GB HBM3", (9, 0), 132, 79, 50, 1980, 2619, 5120) == TARGETS["h100"]
    assert describe("H200", (9, 0), 132, 139, 60, 1980, 3201, 6016) == TARGETS["h200"]


@pytest.mark.parametrize(
    ("card", "tflops", "tb_per_s"),
    [
        (("H100 PCIe", (9, 0), 114, 79, 50, 1755, 1593, 5120), 800, 2.0),
        (("H100 NVL", (9, 0), 132, 93, 60, 1785, 2619, 6016), 965, 3.9),
        (("H20", (9, 0), 78, 95, 60, 1980, 2619, 6144), 148, 4.0),
        (("GH200 480GB", (9, 0), 132, 95, 60, 1980, 2619, 6144), 1070, 4.0),
        (("H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, 9, 6, 1980, 2619, 640), 130, 0.42),
        (("GeForce RTX 5070", (12, 0), 48, 12, 48, 2512, 14001, 192), 62, 0.672),
    ],
)
def test_other_cards_are_modelled_as_themselves(card, tflops, tb_per_s):
    target = describe(*card)
    assert (target.sms, target.l2_bytes) == (card[2], card[4] << 20)
    assert target.hbm_bytes_per_us == pytest.approx(0.9e6 * tb_per_s, rel=0.05)
    peak = target.sms * target.cycles_per_us * target.flops_per_cycle / 1e6
    assert peak == pytest.approx(tflops, rel=0.1)
    plan = make_plan(qgemm.plan(qgemm.Spec(), SQUARE, target.name).problem, target, Pins())
    assert qgemm.Plan.from_json(plan.to_json()) == plan
    assert f"on {target.sms} SMs" in plan.explain()


@pytest.mark.parametrize("sms", [16, 114, 132, 144])
@pytest.mark.parametrize("pins", [{}, {"split_k": "stream"}, {"cluster": (2, 2)}, {"max_sms": 120}])
def test_a_stored_plan_is_refitted_to_the_device(sms, pins, monkeypatch):
    plan = qgemm.Plan.from_json(qgemm.plan(qgemm.Spec(), SQUARE, "h100", **pins).to_json())
    placed = problems.build_problem(check_call(qgemm.Spec(), SQUARE), "sm90")
    monkeypatch.setattr(problems, "build_problem", lambda *_: placed)
    monkeypatch.setattr(planning, "Launch", lambda plan, *_: plan)
    monkeypatch.setattr(device, "target_of", lambda _: replace(TARGETS["h200"], sms=sms))
    call = SimpleNamespace(device=torch.device("cuda", 0), functions={})
    fitted = planning.prepare_launch(call, plan)
    usable = min(sms, pins.get("max_sms", sms))
    assert 0.7 * usable <= fitted.clusters * fitted.config.cluster_size <= usable
    assert fitted.config == plan.config and (fitted is plan) == (sms == 132)


def test_the_key_follows_the_cpu_and_the_cuda_build(tmp_path, monkeypatch):
    config, release = qgemm.plan(qgemm.Spec(), SQUARE).config, cache.release()
    monkeypatch.setattr(cache, "_host", cache._host.__wrapped__)
    monkeypatch.setattr(cache, "_CPU_INFO", tmp_path / "cpuinfo")

    def entry(flags, build=(13, 0), cores=2):
        cache._CPU_INFO.write_text(f"cpu MHz\t: {cores}000\nflags\t\t: {flags}\n" * cores)
        monkeypatch.setattr(compiler, "cuda_build", lambda: build)
        return cache.entry_path(config)

    assert entry("avx2") == entry("avx2", cores=4)
    assert len({entry("avx2"), entry("avx2 avx512f"), entry("avx2", (12, 9))}) == 3
    assert cache.release() == release  # `cache clear --stale` spares other hosts' entries


def test_the_driver_is_checked_against_the_build_in_use(monkeypatch):
    import cutlass

    assert compiler.cuda_build()[0] == cutlass.CUDA_VERSION.major
    monkeypatch.setattr(device, "driver_version", lambda: 12090)
    monkeypatch.setattr(compiler, "cuda_build", lambda: (13, 0))
    monkeypatch.setattr(cache, "_launchers", {})
    with pytest.raises(qgemm.DeviceError, match=r"CUDA 13\.0 or later.*one for CUDA 12\.9"):
        cache.launcher_for(qgemm.plan(qgemm.Spec(), SQUARE).config)


def test_odd_characters_in_the_temporary_folder_and_the_cache(tmp_path):
    folder = tmp_path / 'it\'s a "{folder}", \\ $x=é'
    folder.mkdir()
    script = """
import sys, torch, qgemm
from qgemm.runtime import cache
x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
plan = qgemm.plan(qgemm.Spec(), {"a": x, "b": x})
assert "cutlass" not in sys.modules
kernel = qgemm.compile(plan)
assert kernel.resources.registers and kernel.sass and cache.launcher_for(plan.config)
assert cache.is_saved(plan.config)
"""
    environment = os.environ | {"TMPDIR": str(folder), "QGEMM_CACHE_DIR": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
