"""A checked call as the planner and the kernels see it: a static description, and sizes."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import permutations

from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import BF16
from qgemm.frontend.ir.program import ARGUMENTS, WHOLE, Node, Program, output_name
from qgemm.frontend.spec import Spec, Varlen
from qgemm.frontend.storage import Copy, Storage
from qgemm.lowering.arithmetic import Arithmetic, lower
from qgemm.lowering.blocks import WIDEST_TILE, blocks_beyond_tiles
from qgemm.lowering.flatten import flatten_batches
from qgemm.lowering.placement import ACROSS_K, Placed, place_all, spreads_groups
from qgemm.lowering.prints import without_prints
from qgemm.lowering.prologue import Affine, affine_form
from qgemm.lowering.row_passes import RowPasses
from qgemm.lowering.tiled_scales import with_tiled_scales

MAX_DIMENSION = 2**30  # the span of a ragged tensor map; other coordinates stay within int32
MAX_GRAIN = 256
MAX_OPERATIONS = 8192  # of an epilogue; a kernel holds a copy of them for each element of a thread


@dataclass(frozen=True)
class GemmDesc:
    """Everything about a product that a kernel is specialised for. It holds no sizes."""

    varlen: Varlen | None
    gather: bool
    scatter: bool
    symmetric: bool
    arithmetic: Arithmetic
    program: Program
    storages: tuple[Storage, ...]
    grain: int  # a power of two that divides n, where the epilogue halves the whole width
    epilogue_name: str = "linear"  # for the kernel's name

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, object]:
        """Without what is cached: another process hashes strings differently."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _hash(self) -> int:
        """The planner looks a description up thousands of times."""
        return hash((self.varlen, self.storages[-1], self.arithmetic, len(self.program.nodes)))

    @cached_property
    def storage(self) -> dict[str, Storage]:
        return {storage.name: storage for storage in self.storages}

    @cached_property
    def arguments(self) -> dict[str, Node]:
        """The epilogue's, then the prologues' under their qualified names."""
        prologues = (x.prologue.program for x in self.arithmetic.operands if x.prologue)
        return {
            k: v for program in (self.program, *prologues) for k, v in program.arguments.items()
        }

    def dtype_of(self, node: Node) -> str | None:
        """Of the tensor that a node reads, if it reads one."""
        storage = self.storage.get(node.detail) if node.op in ARGUMENTS else None
        return storage.dtype if storage else None

    @cached_property
    def packed_affine(self) -> Affine | None:
        """B's prologue, where 16-bit arithmetic on pairs of codes gives what fp32 would."""
        b = self.arithmetic.b
        form = affine_form(b.program, "b") if b.program and b.element.unsigned else None
        if form is None or b.program is None:
            return None
        zero = None if form.zero is None else self.dtype_of(b.program.nodes[form.zero])
        is_byte = zero is not None and zero in dtypes.INTEGERS and dtypes.BYTES[zero] == 1
        small_zero = form.constant_zero(b.program) is not None or is_byte
        # Any other scale is split in two, whose smaller part needs bf16's range.
        same_type = self.dtype_of(b.program.nodes[form.scale]) == b.staged.name
        return form if small_zero and (same_type or b.staged.exponent_bits == 8) else None

    @cached_property
    def is_int4_by_bf16(self) -> bool:
        """Whether B's prologue is `(codes - 8) * scale`, with the scale and the result in bf16."""
        b, form = self.arithmetic.b, self.packed_affine
        if form is None or b.program is None or (b.bits, form.constant_zero(b.program)) != (4, 8):
            return False
        return b.staged == BF16 and self.dtype_of(b.program.nodes[form.scale]) == BF16.name

    @property
    def numbers(self) -> list[str]:
        """The scalars that come as Python numbers."""
        return [name for name in self.arguments if name not in self.storage]

    @property
    def has_second_product(self) -> bool:
        return "a2" in self.storage and "a2" not in self.arguments

    @cached_property
    def only_rounds(self) -> bool:
        """Whether the one result is the mainloop's fp32 sums, in 16-bit rows that stay in place."""
        (output, *others), a, b = self.program.outputs, *self.arithmetic.operands
        if others or not output.is_matrix or self.program.nodes[output.node].op != "accumulator":
            return False
        stored = self.storage[output_name(0)]
        scaled = any(x.scale_at == "epilogue" or x.scale.global_scale for x in (a, b))
        integers = a.staged.integer and not self.arithmetic.promotes
        if scaled or integers or self.has_second_product or self.scatter or self.symmetric:
            return False
        return stored.aligned and stored.order == "row" and stored.dtype in ("bfloat16", "float16")

    @property
    def spreads_groups(self) -> bool:
        needed = spreads_groups(self.varlen, self.arithmetic, self.program, self.grain)
        return needed and not self.transposed_operands

    @property
    def gathers_by_copy(self) -> bool:
        """Whether `cp.async` fetches A. Threads that dequantise A look its rows up themselves."""
        return self.gather and not self.spreads_groups and not self.arithmetic.dequantizes("a")

    @cached_property
    def transposed_operands(self) -> str:
        """The names of those that are read across K, though some tiles need them K-major."""
        across = (x for x, order in ACROSS_K.items() if self.storage[x].order == order)
        return "".join(filter(self.arithmetic.can_transpose, across))

    @property
    def transposed_operand(self) -> str | None:
        """The one that passes through registers for that."""
        in_registers = self.arithmetic.can_transpose_in_registers
        return self.transposed_operands or None if in_registers else None

    @cached_property
    def tiled_scales(self) -> str:
        """The names of the operands whose scales are in the order "tiled"."""
        return "".join(x.name[0] for x in self.storages if x.order == "tiled")

    @property
    def ragged_rows(self) -> bool:
        return self.varlen in ("m", "masked")


@dataclass(frozen=True)
class Problem:
    spec: Spec  # with its functions traced
    desc: GemmDesc
    m: int
    n: int
    k: int
    batches: int  # or groups
    expected_rows: int | None
    copies: tuple[Copy, ...]
    passes: tuple["Problem", ...] = ()  # that follow, if `desc` has only the epilogue's first sweep

    @property
    def program(self) -> Program:
        """The whole epilogue."""
        assert isinstance(self.spec.epilogue, TracedEpilogue)
        return self.spec.epilogue.program


def build_problem(
    call: Call, arch: str, transposed: str = "", widest_row: int = WIDEST_TILE, tiled: str = ""
) -> tuple[Problem, list[Placed]]:
    """`transposed` names the operands for the kernel to transpose, if that saves their copies.
    `tiled` names those whose scales it takes in tiles, if the tensor cores apply them.

    A row that the epilogue needs whole takes further passes, if it is wider than `widest_row`.
    """
    call = without_prints(call)
    too_wide = call.program.keeps_rows and call.shapes.n > widest_row
    if too_wide or blocks_beyond_tiles(call.program, call.shapes.n):
        passes = RowPasses(call)
        first, placed = build_problem(passes.first_call(call), arch, transposed, tiled=tiled)
        later = tuple(build_problem(each, arch)[0] for each in passes.later_calls(call))
        return replace(first, spec=call.traced_spec, passes=later), placed
    call = flatten_batches(call)
    spec, shapes, program = call.spec, call.shapes, call.program
    batches = math.prod(shapes.groups)
    sizes = {"m": shapes.m, "n": shapes.n, "k": shapes.k, "the number of batches": batches}
    for name, size in (*sizes.items(), ("a dimension of a", max(call.arguments["a"].shape))):
        if size > MAX_DIMENSION:
            raise SpecError(f"{name} is {size}; a kernel takes at most 2**30")
    for of, function in call.functions.items():
        if (count := len(function.program.nodes)) > MAX_OPERATIONS:
            raise SpecError(
                f"the {'epilogue' if of == 'out' else 'prologue'} {function.name} has {count:,} "
                f"operations; a kernel takes at most {MAX_OPERATIONS:,}"
            )
    arithmetic = lower(*call.operands, arch)
    if max(x.bits for x in call.operands) > 32:
        raise SpecError("a and b have dtype float64, which only the reference takes; use float32")
    if call.second and call.arguments["a2"].element_size() > 4:
        raise SpecError("a2 and b2 have dtype float64, which only the reference takes")
    for x, other in permutations(arithmetic.operands):
        if other.prologue and x.staged != other.staged:
            raise SpecError(
                f"{x.name} has dtype {x.element}, which only the reference takes beside "
                f"{other.name}_prologue; its values are 16-bit, so cast {x.name} to 16 bits too"
            )

    halves_whole = any(WHOLE in columns.folds for columns in program.widths)
    grain = math.gcd(shapes.n, MAX_GRAIN) if halves_whole else MAX_GRAIN
    placed = place_all(call, arithmetic, grain, transposed)
    if arithmetic.block_scaled:
        placed = with_tiled_scales(call, placed, tiled)
    storages = tuple(place.storage for place in placed)
    modes = spec.varlen, spec.gather, spec.scatter, spec.symmetric
    desc = GemmDesc(*modes, arithmetic, program, storages, grain, call.epilogue.name)
    expected = call.arguments.get("expected_rows")
    rows = None if expected is None else math.ceil(expected)
    copies = tuple(place.copy for place in placed if place.copy)
    traced = call.traced_spec
    return Problem(traced, desc, shapes.m, shapes.n, shapes.k, batches, rows, copies), placed
