"""The backend: Inductor, with qgemm's pass first among those that follow autograd."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from qgemm import compat
from qgemm.environment import log, logs

NAME = "qgemm"


@cache
def _source_digest() -> str:
    """Inductor's caches hold graphs that any part of qgemm may have shaped."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Backend:
    """It takes `torch.compile`'s `mode` and `options` as Inductor does."""

    __name__ = NAME

    def __init__(
        self,
        always: bool = False,
        generates_code: bool = True,
        on_outcomes: Callable[[list[Any]], None] = lambda outcomes: None,
    ) -> None:
        """Checks may fuse whatever it costs, and run what is left of a graph in eager mode."""
        self._always, self._generates_code, self._on_outcomes = always, generates_code, on_outcomes
        self._resets: list[Callable[[], None]] = []

    def __call__(
        self,
        graph: GraphModule,
        inputs: list[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        from qgemm.torch.backend.attention import replace_decoding_attention
        from qgemm.torch.backend.causal_masks import replace_causal_masks
        from qgemm.torch.backend.constant_weights import mark_parameters, promise_constant_weights
        from qgemm.torch.backend.fusion import Fuser

        if count := replace_causal_masks(graph):
            log(f"backend: {count} attention(s) have a constant, causal mask, and now do without")
        inductor = compat.Inductor(mode, options)
        self._resets.append(inductor.reset)
        fuser = Fuser(inductor.setting("emulate_precision_casts"), self._always)

        # Inductor's own kernels may overlap too, and freezing renumbers the inputs.
        trusts_order = not (inductor.setting("triton.enable_pdl") or inductor.setting("freezing"))

        def on_inference(graph: Graph, parameters: Sequence[int]) -> None:
            mark_parameters(graph, parameters if trusts_order else ())

        def fuse(graph: Graph) -> None:
            if count := replace_decoding_attention(graph):
                log(f"backend: {count} attention(s) with one query became two products each")
            self._on_outcomes(fuser(graph))
            if count := promise_constant_weights(graph):
                log(f"backend: {count} fused product(s) have constant weights")

        # A graph from Inductor's cache skips the pass, which would then log nothing.
        key = _source_digest() if self is backend and not logs() else None
        return inductor.compile(graph, inputs, fuse, key, on_inference, self._generates_code)

    def reset(self) -> None:
        """`torch.compiler.reset` frees the CUDA graphs through this."""
        while self._resets:
            self._resets.pop()()


backend = Backend()


def register() -> None:
    """Dynamo finds an installed qgemm by its entry point, and refuses to register a name twice."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        compat.register_backend(backend, NAME)
