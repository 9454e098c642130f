"""Memory instructions on raw addresses. Data moves as 32-bit words; `codec` gives them types."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

Words = Sequence[Any]

# Of a block-scaled MMA, by the bits of a staged element and the length of a block.
BLOCK_SCALED_KINDS = {(4, 16): "mxf4nvf4", (4, 32): "mxf4", (8, 32): "mxf8f6f4"}

_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def assemble(
    text: str,
    results: Sequence[Any],
    *operands: Any,
    updating: Sequence[Any] = (),
    pure: bool = False,
) -> list[Any]:
    """Inline PTX, in which $0, $1, ... name the results and then the operands.

    The results start out as `updating`, if that is given.
    """
    kinds = [result.mlir_type for result in results]
    returned = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else next(iter(kinds), None)
    constraints = [f"={_CONSTRAINTS[result]}" for result in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    constraints += map(str, range(len(updating)))
    values = [operand.ir_value() for operand in (*operands, *updating)]
    value = llvm.inline_asm(
        returned, values, text, ",".join(constraints), has_side_effects=not pure
    )
    if len(results) <= 1:
        return [result(value) for result in results]
    return [result(llvm.extractvalue(kinds[i], value, [i])) for i, result in enumerate(results)]


def registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def lane_index() -> Any:
    """Read anew at each call, so that what follows from it is not held across the mainloop."""
    return assemble("mov.u32 $0, %laneid;", [Int32])[0] & 31


def load_global(
    address: Any, nbytes: int, valid: Any = True, otherwise: int = 0, whole_line: bool = False
) -> Words:
    """Where not `valid`, nothing is accessed and every word is `otherwise`.

    `whole_line` has L2 fetch all 128 bytes around the address.
    """
    count = max(nbytes // 4, 1)
    access = "L2::128B." * whole_line + _ACCESS[nbytes]
    clear = "".join(f"mov.b32 ${i}, {otherwise}; " for i in range(count))
    load = f"@${count + 1} ld.global.{access} {registers(0, count)}, [${count}];"
    return assemble(clear + load, [Int32] * count, Int64(address), Boolean(valid))


def store_global(address: Any, nbytes: int, words: Words, valid: Any = True) -> None:
    text = f"@$1 st.global.{_ACCESS[nbytes]} [$0], {registers(2, len(words))};"
    assemble(text, [], Int64(address), Boolean(valid), *words)


def prefetch_global(address: Any, valid: Any = True, level: int = 1) -> None:
    assemble(f"@$1 prefetch.global.L{level} [$0];", [], Int64(address), Boolean(valid))


def load_shared(address: Any, nbytes: int, valid: Any = True) -> Words:
    """Where not `valid`, nothing is accessed and every word is zero."""
    count = max(nbytes // 4, 1)
    text = f"ld.shared.{_ACCESS[nbytes]} {registers(0, count)}, [${count}];"
    if valid is True:
        return assemble(text, [Int32] * count, Int32(address))
    clear = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    return assemble(f"{clear}@${count + 1} {text}", [Int32] * count, Int32(address), valid)


def store_shared(address: Any, nbytes: int, words: Words) -> None:
    text = f"st.shared.{_ACCESS[nbytes]} [$0], {registers(1, len(words))};"
    assemble(text, [], Int32(address), *words)


def store_matrices(address: Any, words: Words, transposed: bool) -> None:
    """Each word is this thread's pair of an 8x8 matrix; lane i addresses line i of them all."""
    shape = f"m8n8.x{len(words)}{'.trans' if transposed else ''}"
    text = f"stmatrix.sync.aligned.{shape}.shared.b16 [$0], {registers(1, len(words))};"
    assemble(text, [], Int32(address), *words)


def load_matrices(address: Any, transposed: bool) -> Words:
    """Undoes `store_matrices`, for four matrices."""
    shape = f"m8n8.x4{'.trans' if transposed else ''}"
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {registers(0, 4)}, [$4];"
    return assemble(text, [Int32] * 4, Int32(address))


def copy_bytes(destination: Any, source: Any, size: int, nbytes: Any) -> None:
    """Starts filling 4 or 8 bytes of shared memory: `nbytes` from the source, and then zeros."""
    text = f"cp.async.ca.shared.global [$0], [$1], {size}, $2;"
    assemble(text, [], Int32(destination), Int64(source), Int32(nbytes))


def copy_chunk(destination: Any, base: Any, chunk: Any, offset: int, nbytes: Any = None) -> None:
    """Starts copying 16 bytes from `base + 16 * chunk + offset`; zeros if chunk is -1.

    With `nbytes`, only that many are read and the rest are zeros.
    """
    clipped = nbytes is not None
    last = "size" if clipped else "absent"
    text = f"""{{
        .reg .pred absent; .reg .b64 source; .reg .b32 size;
        setp.eq.s32 absent, $2, -1;
        mad.wide.u32 source, $2, 16, $1;
        {"selp.b32 size, 0, $3, absent;" if clipped else ""}
        cp.async.cg.shared.global.L2::128B [$0], [source + {offset}], 16, {last};
    }}"""
    assemble(text, [], Int32(destination), Int64(base), Int32(chunk), *[nbytes] * clipped)
