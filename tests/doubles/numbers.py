"""Narrow numbers from their bit fields, and the ordinary instructions that the doubles share."""

from cutlass import Float32, Int32

from qgemm.backends.common.dsl.flow import select, when
from qgemm.backends.common.dsl.ptx import assemble

# Exponent bits, mantissa bits, and the least magnitude code that is not a finite number.
FIELDS = {
    "e2m1": (2, 1, None),
    "e2m3": (2, 3, None),
    "e3m2": (3, 2, None),
    "e4m3": (4, 3, 0x7F),
    "e5m2": (5, 2, 0x7C),
    "f16": (5, 10, 0x7C00),
    "bf16": (8, 7, None),
}
NAN = float("nan")


def width(name):
    return {"tf32": 32, "s8": 8}.get(name) or 1 + sum(FIELDS[name][:2])


def value(word, first_bit, name):
    """The element of type `name` that starts at a bit of a word."""
    if name == "tf32":
        return word.bitcast(Float32)
    if name == "s8":
        return Float32((word >> first_bit) << 24 >> 24)
    exponent, mantissa, special = FIELDS[name]
    # Placed at the bottom of fp32's exponent, the code is a number too small by the biases.
    rescale = (254 - (2 ** (exponent - 1) - 1)) << 23
    text = f"""{{
        .reg .b32 code, size, sign; .reg .pred special;
        shr.u32 code, $1, $2;
        and.b32 size, code, {2 ** (exponent + mantissa) - 1};
        setp.ge.u32 special, size, {special or 2**31};
        shl.b32 sign, code, {31 - exponent - mantissa};
        and.b32 sign, sign, 0x80000000;
        shl.b32 size, size, {23 - mantissa};
        or.b32 size, size, sign;
        mul.f32 $0, size, 0f{rescale:08X};
        selp.f32 $0, 0f7FFFFFFF, $0, special;
    }}"""
    return assemble(text, [Float32], Int32(word), Int32(first_bit), pure=True)[0]


def scale(word, byte, name):
    if name == "ue4m3":
        return value(word & 0x7F7F7F7F, 8 * byte, "e4m3")
    code = (word >> 8 * byte) & 0xFF
    return select(code == 255, NAN, select(code == 0, 1 << 22, code << 23).bitcast(Float32))


def multiply_tf32(sums, a, b):
    """16 x 8 x 8. Every scaled narrow element is exact in TF32."""
    text = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    return assemble(text, [Float32] * 4, *(x.bitcast(Int32) for x in (*a, *b)), updating=sums)


def require(condition):
    """What the hardware would fault on."""
    with when(condition ^ True):
        assemble("trap;", [])


def in_cta(address, rank):
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    return assemble(text, [Int32], Int32(address), Int32(rank), pure=True)[0]


def complete_bytes(barrier, nbytes):
    text = "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [$0], $1;"
    assemble(text, [], Int32(barrier), Int32(nbytes))
