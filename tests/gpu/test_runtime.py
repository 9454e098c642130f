from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_close, ints, offsets, operands, rand
from torch.autograd import forward_ad

import qgemm
from qgemm import Spec

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]


def product(tensors):
    return tensors["a"].double() @ tensors["b"].double()


def dynamic_plan(tensors):
    pins = {"scheduler": "dynamic", "tile": (128, 128), "max_sms": 32}
    multicasts = qgemm.plan(Spec(), tensors).arch != "sm120"
    return qgemm.plan(Spec(), tensors, cluster=(1 + multicasts, 1), **pins)


def test_each_call_runs_on_the_current_stream():
    tensors = operands(512, 512, 256)
    qgemm.matmul(Spec(), tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        tensors["a"].normal_()
        result = qgemm.matmul(Spec(), tensors)
    torch.cuda.synchronize()
    assert_close(result, product(tensors))


def test_a_repeated_call_notices_every_change():
    tensors = operands(128, 128, 128)
    a, b = tensors.values()
    for changes in (
        {},
        {"a": rand(128, 128)},
        {"a": a.mT},
        {"a": rand(128, 256)[:, :128]},
        {"a": rand(128 * 128 + 1)[1:].view(128, 128)},
        {"a": a.half(), "b": b.half()},
        {"b": a},
        {"a": a.cpu(), "b": b.cpu()},
        {},
    ):
        for _ in range(2):
            assert_close(qgemm.matmul(Spec(), tensors | changes), product(tensors | changes))
    assert qgemm.matmul(Spec(), a=a, b=b.clone().requires_grad_()).requires_grad
    with pytest.raises(qgemm.SpecError, match="b is on cpu"):
        qgemm.matmul(Spec(), a=a, b=b.cpu())


def test_threads_and_streams_share_no_counter():
    problems = [operands(2048, 2048, 256) for _ in range(4)]
    plan = dynamic_plan(problems[0])
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [qgemm.matmul(Spec(), tensors, plan=plan) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for tensors, repeats in zip(problems, results, strict=True):
        assert_close(repeats[0], product(tensors))
        assert all(torch.equal(repeats[0], repeat) for repeat in repeats)


def test_graphs_own_their_counters_and_may_hold_a_first_call():
    tensors = operands(2048, 1920, 200, dtype=torch.float16)
    plan, graphs, results = dynamic_plan(tensors), [], []
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append(qgemm.matmul(Spec(), tensors, plan=plan))
    for _ in range(3):
        tensors["a"].normal_()
        torch.cuda.synchronize()
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        for result in results:
            assert_close(result, product(tensors))


def test_a_replay_sees_new_counts():
    spec, out = Spec(varlen="masked"), rand(3, 256, 136)
    tensors = operands(256, 136, 72, (3,), (3,)) | {"counts": ints([1, 1, 1]), "out": out}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        qgemm.matmul(spec, tensors)
    for counts in ([256, 0, 7], [3, 130, 0]):
        tensors["counts"].copy_(ints(counts))
        expected = qgemm.reference(spec, tensors | {"out": torch.full_like(out, torch.nan).float()})
        out.fill_(torch.nan)
        graph.replay()
        assert_close(out, expected)


def test_a_chain_of_launches_sees_each_result():
    x, shift = rand(512, 512), torch.eye(512, device="cuda").roll(1, 1).bfloat16()
    buffers = [x.clone(), torch.empty_like(x)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(100):
            qgemm.matmul(Spec(), a=buffers[step % 2], b=shift, out=buffers[1 - step % 2])
    graph.replay()
    assert torch.equal(buffers[0], x.roll(100, 1))


def test_an_aligned_product_allocates_only_its_output_and_never_waits():
    tensors = operands(300, 512, 256, b_batch=(2,))
    tensors |= {"cu_seqlens": offsets([100, 156]), "a_index": ints(list(range(256)))}
    for spec, arguments in [
        (Spec(), operands(256, 512, 256)),
        (Spec(varlen="m", gather=True), tensors),
    ]:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            qgemm.matmul(spec, arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_a_product_is_one_launch_of_our_kernel():
    tensors = operands(300, 512, 256, b_batch=(2,)) | {"cu_seqlens": offsets([100, 156])}
    qgemm.matmul(Spec(varlen="m"), tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        qgemm.matmul(Spec(varlen="m"), tensors)
        torch.cuda.synchronize()
    (kernel,) = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    assert "qgemm" in kernel.name


def test_a_kernel_from_stored_json_serves_other_sizes():
    tensors = operands(256, 256, 256) | {"alpha": 2.0}
    kernel = qgemm.compile(qgemm.Plan.from_json(qgemm.plan(Spec(), tensors).to_json()))
    for tensors in (operands(256, 256, 256), operands(77, 1001, 50)):
        assert_close(kernel(tensors | {"alpha": 3}), 3 * product(tensors))


def test_offsets_on_the_cpu_are_named():
    tensors = operands(64, 64, 64, b_batch=(1,)) | {"cu_seqlens": offsets([64])}
    qgemm.matmul(Spec(varlen="m"), tensors)
    with pytest.raises(qgemm.SpecError, match="cu_seqlens is on cpu"):
        qgemm.matmul(Spec(varlen="m"), tensors | {"cu_seqlens": tensors["cu_seqlens"].cpu()})


def test_checking_applies_to_repeated_calls(monkeypatch):
    tensors = operands(64, 64, 64, b_batch=(2,)) | {"cu_seqlens": ints([0, 70, 64])}
    qgemm.matmul(Spec(varlen="m"), tensors)
    monkeypatch.setenv("QGEMM_CHECK", "1")
    with pytest.raises(qgemm.SpecError, match=r"cu_seqlens\[1\] is 70"):
        qgemm.matmul(Spec(varlen="m"), tensors)


def test_a_missing_gradient_is_never_silent():
    tensors = operands(64, 64, 64)
    tensors["b"].requires_grad_()
    result = qgemm.matmul(Spec(), tensors)
    assert_close(result.detach(), product(tensors).detach())
    result.sum().backward()
    assert_close(tensors["b"].grad, tensors["a"].double().sum(0)[:, None].expand(64, 64))
    with pytest.raises(qgemm.SpecError, match="a product with out has none"):
        qgemm.matmul(Spec(), tensors | {"out": rand(64, 64)})
    with forward_ad.dual_level(), pytest.raises(qgemm.SpecError, match="no forward-mode"):
        qgemm.matmul(Spec(), a=forward_ad.make_dual(tensors["a"], tensors["a"]), b=rand(64, 64))
    with torch.inference_mode():
        assert not qgemm.matmul(Spec(), tensors | {"out": rand(64, 64)}).requires_grad
