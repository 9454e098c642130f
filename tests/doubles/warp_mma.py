"""Block-scaled `mma.sync`, from the manual's fragment and scale-selector tables."""

from cutlass import cute

from doubles import numbers
from qgemm.backends.sm120 import instructions
from qgemm.runtime import compiler

_decoded = {}  # a fragment serves many instructions, and tracing it once saves minutes


def _elements(word, name, scale, kind, packed, k_half, holder):
    """A register's values. It holds k = 4q + i of each 16, or for packed FP4 8q + i of each 32."""
    key = id(word), id(scale.word), scale.byte, scale.thread
    if key not in _decoded:
        lane, count = cute.arch.lane_idx(), 8 if packed else 4
        first_k = (lane & 3) * count + k_half * 4 * count
        byte = scale.byte + first_k // (16 if kind == "nvfp4" else 32)
        scales = cute.arch.shuffle_sync(scale.word, (lane & 28) + holder)
        factor = numbers.scale(scales, byte, "ue4m3" if kind == "nvfp4" else "ue8m0")
        # In a byte of its own, FP4 has two bits of padding below it.
        bits = [4 * i if packed else 8 * i + 2 * (name == "e2m1") for i in range(count)]
        _decoded[key] = word, scale, [numbers.value(word, bit, name) * factor for bit in bits]
    return _decoded[key][-1]


def multiply_scaled(elements, scale, sums, a, b, scales):
    (a_name, b_name), (a_scale, b_scale) = (x.ptx for x in elements), scales
    scale = scale.name
    packed = a_name == b_name == "e2m1"
    legal_bytes = (0,) if scale == "nvfp4" else (0, 2) if packed else range(4)
    assert a_scale.byte in legal_bytes and a_scale.thread in range(2)
    assert b_scale.byte in legal_bytes and b_scale.thread in range(4)
    # A's odd registers are of the lower rows, whose scales the second thread of the pair holds.
    rows = [
        _elements(word, a_name, a_scale, scale, packed, i // 2, 2 * a_scale.thread + i % 2)
        for i, word in enumerate(a)
    ]
    columns = [
        _elements(word, b_name, b_scale, scale, packed, i, b_scale.thread)
        for i, word in enumerate(b)
    ]
    for i in range(len(rows[0])):
        sums = numbers.multiply_tf32(sums, [x[i] for x in rows], [x[i] for x in columns])
    return sums


def _is_block_scaled(recipe):
    return hasattr(recipe, "desc") and recipe.desc.arithmetic.block_scaled


def install(patch):
    # This double spills over 1 KiB. At -O3, ptxas then lost the sums of earlier stages from a few
    # accumulators; the same PTX is right at -O1 and -O0.
    usual, gently = compiler.options_for, ["--ptxas-options", "'-O1'"]
    patch.setattr(compiler, "options_for", lambda x: usual(x) + gently * _is_block_scaled(x))
    patch.setattr(instructions, "multiply_scaled", multiply_scaled)
