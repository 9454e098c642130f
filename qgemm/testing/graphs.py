"""Random torch programs round matrix products, for the fuzzer of the `torch.compile` backend."""

import math
import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# All other sizes are powers of two, so a size's factors tell what it becomes in a second call.
BATCH, TOKENS = 3, 7
_RESIZED = {BATCH: 5, TOKENS: 11}
_WIDTHS, _WIDE = (16, 32, 64), 512

_SMOOTH = (
    "F.silu({x})", "F.gelu({x})", "F.gelu({x}, approximate='tanh')", "{x}.tanh()", "{x}.sigmoid()",
    "-{x}", "{x} * 0.5", "1 - {x}", "{x} ** 2", "({x} * {x} + 1).rsqrt()", "({x} * {x} + 1).log()",
    "(-{x} * {x}).exp()", "{x}.sin()", "F.softplus({x})", "F.mish({x})", "{x}.erf()", "{x}.clone()",
    "1 / ({x} * {x} + 2)", "({x}.to(WIDE) * 0.3).to({x}.dtype)", "{x}.detach() * {x}",
    "{x} / {x}.shape[0]", "{x}.clone().mul_(2)", "({x} * {x} + 1) ** 0.3",
)  # fmt: skip
# With few bits, rounding alone would move an element across one of their jumps.
_JUMPING = (
    "{x}.relu()", "F.leaky_relu({x})", "{x}.clamp(-0.5, 1)", "{x}.abs()", "F.hardswish({x})",
    "F.elu({x})", "{x} * ({x} > 0.2)", "torch.where(({x} < 1) & ({x} > -1), {x}, 3)",
    "{x}.sign() * {x}", "{x} - {x}.amax(-1, keepdim=True)", "{x}.floor() + {x}",
    "{x} - {x}.amin(-1, keepdim=True)",
)  # fmt: skip
_BINARY = (
    "{x} + {y}", "{y} + {x}", "{x} - {y}", "{x} * {y}", "{y} * {x}", "{x} / ({y} * {y} + 1)",
    "torch.add({x}, {y}, alpha=0.5)", "{x} * F.silu({y})", "{x} * (1 + {y}.to(WIDE)).to({x}.dtype)",
    "torch.lerp({x}, {y}.to({x}.dtype), 0.25)",
)  # fmt: skip
_NORMS = (
    "F.rms_norm({x}, {x}.shape[-1:]) * {g}", "F.layer_norm({x}, {x}.shape[-1:]) * {g}",
    "{g} * ({x}.to(WIDE) * ({x}.to(WIDE).pow(2).mean(-1, True) + 0.1).rsqrt()).to({x}.dtype)",
    "{x}.softmax(-1) * {g}", "{x}.log_softmax(-1) * {g}",
    "{x} / ({x} * {x} + {g} * {g}).sum(-1, True)",
)  # fmt: skip
_COLUMNS = (
    "F.silu({x}.chunk(2, -1)[0]) * {x}.chunk(2, -1)[1]", "{x}[..., ::2] * {x}[..., 1::2].tanh()",
    "torch.cat([-{x}[..., {h}:], {x}[..., :{h}]], -1) + {x}", "{x}[..., {h}:]", "F.glu({x}, -1)",
    "torch.cat([{x}, {x}.tanh()], -1)", "{x}[..., 8:{h} + 8] * 2",
    "{x}.unflatten(-1, (-1, 2))[..., 0] * {x}.unflatten(-1, (-1, 2))[..., -1]",
)  # fmt: skip


class Input(NamedTuple):
    shape: tuple[int, ...]
    scale: float = 1
    transposed: bool = False  # its memory
    dtype: torch.dtype | None = None  # of a mask or of integers
    bound: int = 0  # of integers, on both sides
    trains: bool = True


class Program(NamedTuple):
    source: str
    inputs: tuple[Input, ...]
    dtype: torch.dtype
    autocast: bool
    trains: bool
    dynamic: bool

    def __str__(self) -> str:
        settings = {name: getattr(self, name) for name in self._fields[2:]}
        return "\n".join([self.source, *map(str, self.inputs), str(settings)])

    def function(self, wide: torch.dtype = torch.float32) -> Any:
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "WIDE": wide}
        exec(self.source, scope)
        return scope["program"]

    def tensors(self, seed: int, resized: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [_sample(x, self.dtype, generator, resized) for x in self.inputs]


def _resized(size: int) -> int:
    for old, new in _RESIZED.items():
        while size % old == 0:
            size = size // old * new
    return size


def _sample(wanted: Input, dtype: torch.dtype, generator: Any, resized: bool) -> Tensor:
    shape = [_resized(size) if resized else size for size in wanted.shape]
    values = torch.randn(shape, generator=generator) * wanted.scale
    if bound := _resized(wanted.bound) if resized and wanted.bound else wanted.bound:
        values = torch.randint(-bound, bound, shape, generator=generator)
    values = values > 0 if wanted.dtype == torch.bool else values.to(wanted.dtype or dtype)
    return values.mT.contiguous().mT if wanted.transposed else values


class _Writer:
    """Runs each line as it is written, to know the shapes."""

    def __init__(self, draw: random.Random, jumps: bool) -> None:
        self.draw, self._jumps = draw, jumps
        self.lines: list[str] = []
        self.inputs: list[Input] = []
        self.values: list[str] = []
        self.scope: dict[str, Any] = {"torch": torch, "F": F, "WIDE": torch.float32}
        self.scope["checkpoint"] = lambda function, x, **_: function(x)

    def input(self, *shape: int, **details: Any) -> str:
        wanted, name = Input(shape, **details), f"p{len(self.inputs)}"
        self.inputs.append(wanted)
        self.scope[name] = torch.zeros(shape, dtype=wanted.dtype)
        return name

    def let(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.scope[name] = eval(expression, self.scope)
        self.lines.append(f"{name} = {expression}")
        self.values.append(name)
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.scope[name].shape)

    def _weight(self, *shape: int) -> str:
        transposed, trains = self.draw.random() < 0.5, self.draw.random() < 0.8
        return self.input(*shape, scale=shape[-2] ** -0.5, transposed=transposed, trains=trains)

    def _partner(self, x: str) -> str:
        """A tensor that broadcasts to x."""
        shape = self.shape(x)
        earlier = [name for name in self.values if name != x and self.shape(name) == shape]
        if earlier and self.draw.random() < 0.5:
            return self.draw.choice(earlier)
        return self.input(*self._broadcast(shape))

    def _broadcast(self, shape: tuple[int, ...]) -> list[int]:
        kept = self.draw.choice([0.0, 0.5, 0.5, 0.5, 1.0])
        sizes = [size if self.draw.random() < kept else 1 for size in shape]
        return sizes[self.draw.choice([0, 0, self.draw.randrange(len(sizes) + 1)]) :]

    def product(self, x: str) -> str:
        (*batch, m, k), n = self.shape(x), self.draw.choice(_WIDTHS)
        form = self.draw.randrange(8)
        if form == 0:
            return f"F.linear({x}, {self._weight(k, n)}.mT, {self.input(n)})"
        if form == 1 and len(batch) < 2:
            function, c = "baddbmm" if batch else "addmm", self._broadcast((*batch, m, n))
            factors = f"alpha={self.draw.choice([1, 0.5])}, beta={self.draw.choice([1, 0, -2])}"
            return (
                f"torch.{function}({self.input(*c)}, {x}, {self._weight(*batch, k, n)}, {factors})"
            )
        if form == 2:
            return f"F.silu({x} @ {self._weight(k, n)}) * ({x} @ {self._weight(k, n)})"
        if form == 4 and not batch:
            rows = self.input(TOKENS, dtype=torch.int64, bound=m)
            return f"{x}[{rows}] @ {self._weight(k, n)}"
        if form == 5:
            return f"F.linear({x}, {self._quantized(n, k, f'{x}.dtype')})"
        return f"{x} @ {self._weight(*batch * (form == 3), k, n)}"

    def _quantized(self, n: int, k: int, dtype: str) -> str:
        groups = self.draw.choice([0, 1, 2] if k in _WIDTHS else [0, 1])
        codes = f"{self.input(n, k, dtype=torch.int8, bound=2)}.to({dtype})"
        if not groups:
            return codes
        scales = self.input(n, groups, 1, scale=k**-0.5, trains=False)
        return f"({codes}.unflatten(1, ({groups}, -1)) * {scales}).flatten(1)"

    def unary(self, x: str) -> str:
        return self.draw.choice(_SMOOTH + _JUMPING * self._jumps).format(x=x)

    def binary(self, x: str) -> str:
        return self.draw.choice(_BINARY).format(x=x, y=self._partner(x))

    def mask(self, x: str) -> str:
        mask = self.input(*self._broadcast(self.shape(x)), dtype=torch.bool)
        return self.draw.choice([f"{x}.masked_fill({mask}, 0.25)", f"{x} * {mask}"])

    def norm(self, x: str) -> str:
        return self.draw.choice(_NORMS).format(x=x, g=self.input(self.shape(x)[-1]))

    def wide_norm(self, x: str) -> str:
        """Between two products, with rows too wide for a tile."""
        wide = self.let(f"{x} @ {self._weight(self.shape(x)[-1], _WIDE)}")
        return self.product(self.let(self.norm(self.let(self.binary(wide)))))

    def columns(self, x: str) -> str:
        width = self.shape(x)[-1]
        return self.draw.choice(_COLUMNS).format(x=x, h=width // 2) if width in _WIDTHS else x

    def view(self, x: str) -> str:
        shape = self.shape(x)
        first, second = self.draw.sample(range(len(shape)), 2)
        forms = [f"{x}.transpose({first}, {second})", f"{x}.contiguous()", f"{x}.flatten(0, -2)"]
        forms += [f"{x}.flatten(-2)"] * (len(shape) > 2) * (math.prod(shape[-2:]) <= 256)
        if len(shape) < 4:
            forms += [f"{x}.unsqueeze({first})"]
            forms += [f"{x}.unflatten(-1, (2, -1))"] * 3 * (shape[-1] in _WIDTHS)
        return self.draw.choice(forms)

    def reduction(self, x: str) -> str:
        rank = len(self.shape(x))
        dims = self.draw.choice(
            [[-1], list(range(rank - 1)), [-2], self.draw.sample(range(rank), 2), list(range(rank))]
        )
        op = self.draw.choice(["sum", "mean", "logsumexp", *["amax"] * self._jumps])
        return f"{x}.{op}({dims}, keepdim={self.draw.random() < 0.5})"

    def checkpointed(self, x: str) -> str:
        weight = self._weight(self.shape(x)[-1], self.draw.choice(_WIDTHS))
        return f"checkpoint(lambda x: {self.unary(f'(x @ {weight})')}, {x}, use_reentrant=False)"


def draw_program(seed: int, exact: bool = True) -> Program:
    """`exact`: fp32 products keep all their bits, as on the CPU."""
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32] * 4 + [torch.bfloat16] * 2 + [torch.float16])
    autocast = dtype == torch.float32 and draw.random() < 0.15
    trains, dynamic = draw.random() < 0.6, draw.random() < 0.3
    w = _Writer(draw, jumps=exact and dtype == torch.float32 and not autocast)
    leading = draw.choice([(BATCH, TOKENS), (BATCH, TOKENS), (TOKENS,), (1,), (BATCH, 1)])
    x = w.let(w.product(w.input(*leading, draw.choice(_WIDTHS))))
    steps = {w.product: 4, w.unary: 4, w.binary: 5, w.mask: 1, w.norm: 2, w.columns: 2, w.view: 3}
    steps |= {w.checkpointed: 1, w.wide_norm: 1}
    for step in draw.choices(list(steps), list(steps.values()), k=draw.randint(2, 9)):
        x = w.let(step(x if draw.random() < 0.85 else draw.choice(w.values)))
    results = [x, *(name for name in w.values[:-1] if draw.random() < 0.1)]
    results += [w.reduction(name) for name in w.values if draw.random() < 0.15]
    if draw.random() < 0.15:
        state = w.input(*w.shape(name := draw.choice(w.values)), trains=False)
        w.lines.append(f"{state}.add_({name}.detach())")
    head = f"def program({', '.join(f'p{i}' for i in range(len(w.inputs)))}):"
    source = "\n    ".join([head, *w.lines, f"return [{', '.join(results)}]"])
    return Program(source, tuple(w.inputs), dtype, autocast, trains, dynamic)
