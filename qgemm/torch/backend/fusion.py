"""The pass: each product of a graph, in turn, takes the work around it if that saves time."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from qgemm.environment import log
from qgemm.errors import Error
from qgemm.frontend.call import Call
from qgemm.frontend.epilogue import Epilogue
from qgemm.frontend.spec import Spec
from qgemm.planner.target import Target
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.device import target_for
from qgemm.runtime.dispatch import execute
from qgemm.serialization.operator import to_text
from qgemm.torch.backend import forecast
from qgemm.torch.backend.cut import FINALIZE_US, LAUNCH_US, Cut, Cuts
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.frames import extent
from qgemm.torch.backend.functions import operations_of, write_function
from qgemm.torch.backend.fused_op import matmul_fused
from qgemm.torch.backend.nodes import (
    Unfusable,
    bytes_of,
    has_effect,
    hint_of,
    is_tensor,
    value_of,
)
from qgemm.torch.backend.norms import RowFactor, delay, row_factors
from qgemm.torch.backend.operands import AS_GIVEN, Intake, find_intake
from qgemm.torch.backend.products import Operand, Product, is_product, read_product
from qgemm.torch.backend.region import Region
from qgemm.torch.backend.storing import in_place_of
from qgemm.torch.operators import arguments_read


class Outcome(NamedTuple):
    """What became of one product."""

    product: str
    operations: list[str] | None  # that were fused with it; None if it was left to Inductor
    reason: str

    def __str__(self) -> str:
        if self.operations is None:
            return f"left {self.product} to Inductor: {self.reason}"
        work = f"with {', '.join(self.operations)}" if self.operations else "alone"
        return f"fused {self.product} {work}: {self.reason}"


class _Candidate(NamedTuple):
    cuts: Cuts
    cut: Cut
    intake: Intake
    call: Call  # on meta tensors
    arguments: dict[str, Node]
    us: float = 0  # with the other kernels round it
    unfused_us: float = 0


@dataclass(frozen=True)
class Fuser:
    rounds_all: bool = False  # whether every operation rounds to its dtype, as in eager mode
    always: bool = False  # for the fuzzer: whatever it costs

    def __call__(self, graph: Graph) -> list[Outcome]:
        editor, outcomes = Editor(graph), []
        barriers = [node for node in graph.nodes if has_effect(node) or node.op == "output"]
        for node in graph.nodes:  # it meets the products that `delay` adds, too
            if not (is_product(node) and node.users):
                continue
            name, barrier = _describe(node), next(x for x in barriers if x > node)
            try:
                outcomes.append(Outcome(name, *self._fuse(editor, read_product(node), barrier)))
            except (Unfusable, Error) as refusal:
                outcomes.append(Outcome(name, None, str(refusal)))
                editor.commit()
            log(f"backend: {outcomes[-1]}")
        return outcomes

    def _fuse(self, editor: Editor, product: Product, barrier: Node) -> tuple[list[str], str]:
        target = target_for(value_of(product.node).device)
        for found in [] if self.rounds_all else list(row_factors(Region(product, barrier))):
            if self.always or _delay_gains(editor, found, target):
                log(f"backend: moved the row factor {found.factor} past the next products")
                delay(editor, found)
        editor.move_to(product.node)
        candidates, refusals = [], list[str]()
        for intake in filter(None, [find_intake(editor, product, self.rounds_all), AS_GIVEN]):
            for cuts, cut in _cuts(product, barrier, target):
                try:
                    candidates.append(self._candidate(editor, product, cuts, cut, intake, target))
                    break
                except (Unfusable, Error) as error:
                    refusals += [str(error)] * (intake is AS_GIVEN)
        if not candidates:
            raise Unfusable([*refusals, "an epilogue cannot store it with torch's strides"][0])
        best = candidates[0] if self.always else max(candidates, key=lambda x: x.unfused_us - x.us)
        times = _times(best, target) if best.us else "not timed"
        reason = "; ".join([times, *best.cuts.leftovers(best.cut)])
        operations = best.intake.operations + operations_of(best.cut.stored)
        _compile_ahead(best.call, product.node)
        _replace(editor, best)
        return operations, reason

    def _candidate(
        self, editor: Editor, product: Product, cuts: Cuts, cut: Cut, intake: Intake, target: Target
    ) -> _Candidate:
        """It raises unless the planner has a kernel for it, and expects a gain."""
        spec, operands = _plain(editor, product)
        plain = forecast.check(spec, operands)
        saved = intake.saved_us(target.hbm_bytes_per_us) + cuts.plain().around_us
        if saved - cut.around_us <= forecast.least_loss_us(plain, target) and not self.always:
            raise Unfusable("no gain: too little of the work around it would be saved")
        function, arguments = write_function(editor, cut.stored, self.rounds_all)
        arguments = operands | intake.tensors | arguments
        spec = replace(spec, epilogue=Epilogue(function), **intake.options)
        call = forecast.check(spec, arguments)
        for term, output in zip(cut.stored, call.program.outputs, strict=True):
            width = extent(term.frame.columns)
            if isinstance(width, int) and output.columns.width(call.shapes.n) != width:
                raise Unfusable(f"{term.node} does not vary along the columns")
        candidate = _Candidate(cuts, cut, intake, call, arguments)
        if self.always and not value_of(product.node).is_cuda:
            return candidate
        candidate = candidate._replace(
            us=forecast.own_us(forecast.plan_of(call, target)) + cut.around_us,
            unfused_us=forecast.torch_us(forecast.plan_of(plain, target)) + saved,
        )
        if candidate.us >= candidate.unfused_us and not self.always:
            raise Unfusable(f"no gain: {_times(candidate, target)}")
        return candidate


def _times(candidate: _Candidate, target: Target) -> str:
    return f"{candidate.us:.1f} us predicted on {target.name}, against {candidate.unfused_us:.1f}"


def _describe(node: Node) -> str:
    """Such as `mm_3 (8192x4096 in model.layers.0.mlp.down_proj)`."""
    shape = "x".join(str(hint_of(size)) for size in value_of(node).shape)
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [re.sub(r"^L\['\w+'](\[\d+])?\.", "", path) for path, _ in modules.values()]
    return f"{node.name} ({' in '.join([shape, *paths[-1:]])})"


def _view(editor: Editor, operand: Operand) -> Node:
    node = editor.permute(operand.node, [1, 0]) if operand.transposed else operand.node
    if operand.unsqueezed is None:
        return node
    return editor.call(torch.ops.aten.unsqueeze.default, node, operand.unsqueezed)


def _plain(editor: Editor, product: Product) -> tuple[Spec, dict[str, Node]]:
    """Without a bias or any other epilogue."""
    editor.move_to(product.node)
    operands = {name: _view(editor, operand) for name, operand in product.tensors.items()}
    return Spec(out_dtype=value_of(product.node).dtype, **product.options), operands


def _delay_gains(editor: Editor, found: RowFactor, target: Target) -> bool:
    """It saves the norm's launch and its reading, but the next products must then be qgemm's."""
    a = found.products[0].tensors["a"].node
    gain = LAUNCH_US - FINALIZE_US + bytes_of(a) / target.hbm_bytes_per_us
    for product in found.products:
        plan = forecast.plan_of(forecast.check(*_plain(editor, product)), target)
        gain -= max(forecast.own_us(plan) - forecast.torch_us(plan), 0)
    return gain > 0


def _cuts(product: Product, barrier: Node, target: Target) -> Iterator[tuple[Cuts, Cut]]:
    """The best first, then simpler ones, in case the planner refuses it or finds it slow."""
    tried: list[list[Node]] = []
    for binds_columns in (True, False):
        region = Region(product, barrier, binds_columns)
        cuts = Cuts(region, target.hbm_bytes_per_us)
        binds = any(term.binds_columns for term in region.members.values())
        alone = cuts.plain() if cuts.can_store_product and not binds else None
        for cut in (cuts.best(), cuts.best(reduces=False), alone):
            if cut and (key := [term.node for term in cut.stored]) not in tried:
                tried.append(key)
                yield cuts, cut
        if not binds:
            return


def _compile_ahead(call: Call, node: Node) -> None:
    """The kernels compile in parallel, while Inductor generates the rest."""
    if torch.cuda.is_available():
        compile_ahead(object(), value_of(node), lambda: execute(call.spec, call.arguments, None))


def _replace(editor: Editor, candidate: _Candidate) -> None:
    cut, call = candidate.cut, candidate.call
    arguments = {name: candidate.arguments[name] for name in arguments_read(call)}
    tensors = {name: node for name, node in arguments.items() if is_tensor(node)}
    sizes = {name: node for name, node in arguments.items() if name not in tensors}
    text = to_text(call.bare_spec, None)
    names = " ".join([*tensors, *sizes])
    fused = editor.call(matmul_fused, text, names, [*tensors.values()], [*sizes.values()])
    results = [editor.call(operator.getitem, fused, i) for i in range(len(cut.stored))]
    values = [in_place_of(editor, *pair) for pair in zip(cut.stored, results, strict=True)]
    for term, value in zip(cut.stored, values, strict=True):
        term.node.replace_all_uses_with(value)
    editor.commit(term.node for term in cut.stored)
