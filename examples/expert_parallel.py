"""Experts spread over several processes. Rows travel to their experts and back by all-to-all.

Run it as it is for two processes on the CPU, or on GPUs with `torchrun --nproc-per-node N`.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

import qgemm
from qgemm.torch import Experts


def parallel_experts(local: Experts, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Rank r holds the experts from r * local.num_experts on. Each rank has its own tokens."""
    ranks, each = dist.get_world_size(), local.num_experts
    routing = qgemm.route(expert_ids, ranks * each)
    leaving = routing.cu_seqlens.diff()
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving)
    # The collective needs its sizes on the host. This is the layer's one wait for the GPU.
    sent, received = torch.stack([leaving, arriving]).view(2, ranks, each).sum(2).tolist()

    def exchange(rows: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor:
        return all_to_all_single_autograd(rows, incoming, outgoing, dist.group.WORLD)

    rows = exchange(x[routing.a_index], received, sent)
    ids = torch.arange(each, device=x.device).repeat(ranks)
    ids = ids.repeat_interleave(arriving, output_size=sum(received))[:, None]
    results = local(rows, ids, torch.ones_like(ids, dtype=x.dtype))
    return qgemm.combine(exchange(results, sent, received), routing, weights)


def compare_with_one_process(device: str) -> None:
    rank, ranks, each = dist.get_rank(), dist.get_world_size(), 3
    torch.manual_seed(0)
    whole, local = (Experts(count, 64, 32, device=device) for count in (ranks * each, each))
    mine = slice(rank * each, (rank + 1) * each)
    local.load_state_dict({name: weight[mine] for name, weight in whole.state_dict().items()})
    x = torch.randn(ranks, 40, 64, device=device, requires_grad=True)
    weights, ids = torch.randn(ranks, 40, ranks * each, device=device).softmax(-1).topk(2)

    ours, expected = (
        parallel_experts(local, x[rank], ids[rank], weights[rank]),
        whole(x, ids, weights),
    )
    d_x, d_down = torch.autograd.grad(ours.square().sum(), (x, local.down_proj))
    all_d_x, all_d_down = torch.autograd.grad(expected.square().sum(), (x, whole.down_proj))
    for found, wanted in (
        (ours, expected[rank]),
        (d_x[rank], all_d_x[rank]),
        (d_down, all_d_down[mine]),
    ):
        assert (found - wanted).norm() < 1e-2 * wanted.norm()
    dist.destroy_process_group()


def on_the_cpu(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    compare_with_one_process("cpu")


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        compare_with_one_process("cuda")
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(on_the_cpu, (folder,), nprocs=2)
    print("results and gradients match those of one process with every expert")
