"""Writes the golden files of a release, with that release's code. It needs no GPU.

Usage: python tests/golden/write.py CHECKOUT tests/golden/VERSION [PART ...]
"""

import json
import lzma
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, sys.argv[1])
sys.path.append(str(Path(__file__).parents[1]))

import torch
from golden import cases

import qgemm


def write_plans(folder):
    plans = {
        name: qgemm.plan(spec, tensors, target, **pins)
        for name, (spec, tensors, target, pins) in cases.plans().items()
    }
    (folder / "plans.jsonl").write_text("".join(f"{p.to_json()}\n" for p in plans.values()))
    (folder / "plans.txt").write_text("".join(f"{name}\n" for name in plans))


def write_tuning(folder):
    """Each product's winner has a swizzle that the planner would not choose."""
    from qgemm.runtime import tuned

    path = folder / "tuning.json"
    path.unlink(missing_ok=True)
    with mock.patch.dict(os.environ, QGEMM_TUNING_FILE=str(path)):
        for spec, tensors, target, _ in cases.plans().values():
            pins = qgemm.plan(spec, tensors, target, swizzle=37).decisions
            plan = qgemm.plan(spec, tensors, target, **pins)
            tuned.remember(
                tuned.product_of(plan.problem, plan.target), tuned.Winner(plan.pins, 1.5)
            )
    Path(f"{path}.lock").unlink(missing_ok=True)


def write_bench(folder):
    """The release's report of one product on the CPU. Its times are made up."""
    from qgemm.bench import report

    def exact(tensors):
        return tensors["a"] @ tensors["b"]

    case = mock.Mock(flops=2 * cases.M * cases.N * cases.K, peers={"torch": exact}, baselines=())
    case.name, case.run = "dense.small", lambda tensors: qgemm.matmul(qgemm.Spec(), tensors)
    case.streams_weights, case.select, case.peer_tolerance, case.only_shown = False, dict, 0, ()
    stand_ins = {
        "select_cases": lambda _: [case],
        "prepare": mock.Mock(),
        "input_sets": lambda _: [cases.dense()],
        "race": lambda *_: {"qgemm": 4.0, "torch": 5.0},
    }
    gpu = mock.Mock(**{"get_device_name.return_value": "H100 (made-up times)"})
    with mock.patch.multiple(report, **stand_ins), mock.patch.object(torch, "cuda", gpu):
        report.run_benchmark(["dense"], 1, False, folder / "bench.json")


def write_modules(folder):
    whole, states, results = {}, {}, {}
    for name, (make, inputs) in cases.modules().items():
        module = whole[name] = cases.filled(make())
        result = module(*inputs)
        gradients = torch.autograd.grad(result.sum(), list(module.parameters()))
        states[name], results[name] = module.state_dict(), (result.detach(), *gradients)
    for name, saved in (("modules", whole), ("state_dicts", states), ("module_results", results)):
        torch.save(saved, folder / f"{name}.pt")


def write_programs(folder):
    """The `torch-only` ones have nothing of qgemm, and tell what a torch can read at all."""
    (folder / "programs").mkdir(exist_ok=True)
    ones, to_e8m0 = (torch.ones(1, 2),), cases.Calls(lambda x: x.to(torch.float8_e8m0fnu))
    controls = {
        "torch-only": (cases.filled(torch.nn.Linear(2, 2)), ones),
        "torch-only-mx": (to_e8m0, ones),
    }
    results = {}
    for name, (module, inputs) in (cases.programs() | controls).items():
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        torch.export.save(program, folder / "programs" / f"{name}.pt2")
        with torch.no_grad():
            results[name] = inputs, module(*inputs)
    torch.save(results, folder / "program_results.pt")


def write_pickles(folder):
    (folder / "pickles").mkdir(exist_ok=True)
    for name, value in cases.pickled().items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_models(folder):
    """Each is pickled apart from its stock twin, which tells what a transformers can read."""
    from tiny_models import logits, tiny_model

    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    kinds = {"llama": {"weights": "mxfp4"}, "qwen3_moe": {"fp8": True}, "deepseek_v3": {}}
    stored = {}
    for family, options in kinds.items():
        model = tiny_model(family, cases.BF16, **small | {"first_k_dense_replace": 0}).eval()
        stock = pickle.dumps(model)
        ours = pickle.dumps(qgemm.torch.accelerate(model, **options))
        stored[family] = {"stock": stock, "ours": ours, "logits": logits(pickle.loads(ours))}
    with lzma.open(folder / "models.pickle.xz", "wb") as file:
        pickle.dump(stored, file)


def write_surface(folder):
    from golden.surface import surface

    (folder / "surface.json").write_text(json.dumps(surface(), indent=0, sort_keys=True) + "\n")


def main():
    checkout, folder, *parts = sys.argv[1:]
    if not Path(qgemm.__file__).resolve().is_relative_to(Path(checkout).resolve()):
        sys.exit(f"{checkout} holds no qgemm")
    os.environ["QGEMM_TUNING_FILE"] = str(Path(folder) / "absent.json")
    Path(folder).mkdir(exist_ok=True)
    every = "plans", "tuning", "bench", "modules", "programs", "pickles", "models", "surface"
    for part in parts or every:
        globals()[f"write_{part}"](Path(folder))


if __name__ == "__main__":
    main()
