"""`tcgen05` and cluster launch control, with global memory for TMEM.

The doubles decode the real descriptors, read the real stages, and signal the real barriers.
"""

import operator
from functools import cache
from itertools import compress
from types import SimpleNamespace

import torch
from cutlass import Float32, Int32, Int64, cute

from doubles import numbers
from doubles.numbers import in_cta, require
from qgemm.backends.common import arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, loop, repeat_while, select, when
from qgemm.backends.common.epilogue import maths
from qgemm.backends.sm100 import kernel, launch_control, tcgen05
from qgemm.runtime import launch

SLOTS, PAGE_BYTES = 144, 128 * 512 * 4  # a slot has a page for each CTA of a pair
CLAIMS = 2**16  # work ids, and a count of the requests to cancel
SLOT_BIT = 23  # of an address, above its lane and its column
traced = SimpleNamespace()  # what the kernel that is being traced knows


@cache
def scratch():
    """Which slots are taken, which clusters have started or been cancelled, and the pages."""
    words = torch.zeros(256 + CLAIMS + SLOTS * PAGE_BYTES // 2, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    return SimpleNamespace(all=words, locks=words[:256], claims=words[256 : 256 + CLAIMS])


def _atomic(operation, word, operand):
    text = f"atom.acq_rel.gpu.global.{operation} $0, [$1], $2;"
    return ptx.assemble(text, [Int32], traced.scratch + Int64(word) * 4, Int32(operand))[0]


def _rank():
    return cute.arch.block_idx_in_cluster()


def _cell(address, rank, lane, column):
    """Of TMEM, relative to an address."""
    lane, column = lane + ((address >> 16) & 127), column + (address & 0xFFFF)
    require((lane < 128) & (column < traced.columns))
    page = (address >> SLOT_BIT) * 2 + (rank & 1)
    return (
        traced.scratch + 4 * (256 + CLAIMS) + Int64(page) * PAGE_BYTES + (lane * 512 + column) * 4
    )


def _read(cell, count=1):
    text = f"ld.relaxed.gpu.global{'.v2' * (count - 1)}.b32 {ptx.registers(0, count)}, [${count}];"
    return ptx.assemble(text, [Int32] * count, cell)


def _ranks(ctas):
    return loop(_rank(), _rank() + ctas)


def allocate(slot, columns, ctas):
    assert columns in (32, 64, 128, 256, 512)
    traced.columns = columns
    with when((cute.arch.lane_idx() == 0) & (_rank() % ctas == 0)):
        taken = Cell(Int32(cute.arch.block_idx()[0]) % SLOTS)
        for _ in repeat_while(lambda: _atomic("exch.b32", taken.value, 1) != 0):
            taken.value = (taken.value + 1) % SLOTS
        for rank in _ranks(ctas):
            address = taken.value << SLOT_BIT
            ptx.assemble("st.shared::cluster.b32 [$0], $1;", [], in_cta(slot, rank), address)


def free(address, columns, ctas):
    assert columns == traced.columns
    with when((cute.arch.lane_idx() == 0) & (_rank() % ctas == 0)):
        require(_atomic("exch.b32", address >> SLOT_BIT, 0) == 1)


class Matrix:
    """A shared-memory descriptor, and the manual's canonical layouts."""

    def __init__(self, descriptor, transposed=False):
        require((descriptor >> 46) & 0x7FFF == 1)
        self.start, self.leading, self.stride = (
            (Int32(descriptor >> bit) & 0x3FFF) << 4 for bit in (0, 16, 32)
        )
        mode, self.transposed = Int32(descriptor >> 61) & 7, transposed
        require(mode & 1 == 0)
        self.swizzled, self.log_width = mode != 0, select(mode == 0, 4, 8 - (mode >> 1))

    def load(self, rank, line, k_byte, nbytes):
        width = Int32(1) << self.log_width
        if self.transposed:
            assert nbytes <= 2  # ((T, w, m), (8, k)), where w runs of 16 bytes fill the swizzle
            within, k = nbytes * line, k_byte // nbytes
            across = select(self.swizzled, self.leading, self.stride)
            along = select(self.swizzled, self.stride, self.leading)
            offset = (within & width - 1) + (within >> self.log_width) * across
            offset += (k & 7) * width + (k >> 3) * along
        else:
            offset = (line & 7) * width + (line >> 3) * self.stride + (k_byte & 15)
            offset += (k_byte >> 4) * select(self.swizzled, 16, self.leading)
        address = self.start + offset
        address ^= ((address >> 7) & ((width >> 4) - 1)) << 4
        text = f"ld.shared::cluster.u{8 * nbytes} $0, [$1];"
        return ptx.assemble(text, [Int32], in_cta(address, rank))[0]

    def element(self, rank, line, k, name, packed):
        bits = numbers.width(name)
        if bits >= 8:
            return numbers.value(self.load(rank, line, k * (bits // 8), bits // 8), 0, name)
        bit = k * 4 if packed else (k >> 4) * 128 + (k & 15) * bits
        word = self.load(rank, line, bit >> 3, 1)
        if bits == 6:
            word |= self.load(rank, line, (bit >> 3) + 1, 1) << 8
        return numbers.value(word, bit & 7, name)


class RowsInTensorMemory:
    """An instruction's first operand: a row in each lane, and two elements in each column."""

    def __init__(self, address, transposed):
        assert not transposed
        require((address >> 16) & 127 == 0)
        self.address = address

    def element(self, rank, line, k, name, packed):
        assert numbers.width(name) == 16
        (word,) = _read(_cell(self.address, rank, line, k >> 1))
        return numbers.value(word, 16 * (k & 1), name)


def copy_scales(destination, source, ctas):
    """32 lines of 128 bits, each to a lane of all four quarters."""
    lane, matrix = cute.arch.lane_idx(), Matrix(source)
    for rank in _ranks(ctas):
        words = [matrix.load(rank, lane, 4 * column, 4) for column in range(4)]
        for quarter in loop(0, 128, 32):
            ptx.store_global(_cell(destination, rank, quarter + lane, 0), 16, words)
    cute.arch.sync_warp()


NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
KINDS = {  # K, and the element of each type code
    "f16": (16, {0: "f16", 1: "bf16"}),
    "tf32": (8, {2: "tf32"}),
    "i8": (32, {1: "s8"}),
    "f8f6f4": (32, NARROW),
    "mxf8f6f4": (32, NARROW),
    "mxf4": (64, {1: "e2m1"}),
    "mxf4nvf4": (64, {1: "e2m1"}),
}


def _decode(kind, instruction, ctas):
    def field(first, last):
        return instruction >> first & 2 ** (last - first + 1) - 1

    kind, *qualifiers = kind.split(".")
    (k, types), block = KINDS[kind], qualifiers and int(qualifiers[-1].removeprefix("block"))
    m, n = field(27, 28) << 7 if block else field(24, 28) << 4, field(17, 22) << 3
    assert m == 128 * ctas and n <= 256 and n % (8 * ctas * (2 if kind == "i8" else 1)) == 0
    assert field(0, 3) == field(6, 6) == field(13, 14) == field(31, 31) == 0
    names, transposed = (types[field(7, 9)], types[field(10, 12)]), (field(15, 15), field(16, 16))
    # Narrower elements are only K-major, and TF32 transposes only in a swizzle that is not here.
    assert all(numbers.width(x) in (8, 16) for x in compress(names, transposed))
    assert not transposed[1] or numbers.width(names[1]) != 8 or n % (16 * ctas) == 0
    if block:
        assert (
            field(24, 26) == 0 and field(4, 5) % (k // block) == field(29, 30) % (k // block) == 0
        )
    else:
        assert (field(4, 5), field(23, 23), field(29, 30)) == (2 if kind == "i8" else 1, 0, 0)
    return SimpleNamespace(
        n=n,
        k=k,
        block=block,
        integers=kind == "i8",
        names=names,
        transposed=transposed,
        scale_bytes=(field(29, 30), field(4, 5)),
        scale_name="ue8m0" if field(23, 23) else "ue4m3",
    )


def multiply(kind, instruction, sums, operands, scales, accumulate, ctas):
    """A pair's rows are those of one CTA and then the other, and so are the columns of B."""
    how, lane = _decode(kind, instruction, ctas), cute.arch.lane_idx()
    matrices = [
        (RowsInTensorMemory if isinstance(operand, Int32) else Matrix)(operand, transposed)
        for operand, transposed in zip(operands, how.transposed, strict=True)
    ]

    def line_values(side, holder, staged_line, rank, quarter, line):
        """This lane's k of each four."""
        values = [
            matrices[side].element(
                holder, staged_line, k + (lane & 3), how.names[side], how.k == 64
            )
            for k in range(0, how.k, 4)
        ]
        if not how.block:
            return values
        (word,) = _read(_cell(scales[side], rank, quarter + (line & 31), line >> 5))
        first = how.scale_bytes[side]
        factors = [
            numbers.scale(word, first + i, how.scale_name) for i in range(how.k // how.block)
        ]
        return [value * factors[4 * i // how.block] for i, value in enumerate(values)]

    for rank in _ranks(ctas):
        for first_row in loop(0, 128, 16):
            rows, quarter = [first_row + (lane >> 2) + half for half in (0, 8)], first_row & -32
            top, bottom = (line_values(0, rank, row, rank, quarter, row) for row in rows)
            for first in loop(0, how.n, 8):
                cells = [_cell(sums, rank, row, first + 2 * (lane & 3)) for row in rows]
                before = [select(accumulate, word, 0) for cell in cells for word in _read(cell, 2)]
                column, each = first + (lane >> 2), how.n // ctas
                b = line_values(1, _rank() + column // each, column % each, rank, quarter, column)
                terms = [Float32(0.0)] * 4
                for i in range(0, len(b), 2):
                    a = top[i], bottom[i], top[i + 1], bottom[i + 1]
                    terms = numbers.multiply_tf32(terms, a, b[i : i + 2])
                totals = [
                    Int32(x) + Int32(y)
                    if how.integers
                    else (Int32(x).bitcast(Float32) + y).bitcast(Int32)
                    for x, y in zip(before, terms, strict=True)
                ]
                for cell, words in zip(cells, (totals[:2], totals[2:]), strict=True):
                    ptx.store_global(cell, 8, words)
    cute.arch.sync_warp()


def commit(barrier, receivers, ctas):
    ptx.assemble("fence.acq_rel.gpu;", [])
    cute.arch.sync_warp()
    lane = cute.arch.lane_idx()
    mask = Int32(1) << _rank() if receivers is None else Int32(receivers)
    with when((mask >> lane) & 1 != 0):
        ptx.assemble("mbarrier.arrive.shared::cluster.b64 _, [$0];", [], in_cta(barrier, lane))


def _require_own_strip(address):
    """A warp reaches only the quarter of the lanes that goes with its number."""
    require(((address >> 21) & 3 == cute.arch.warp_idx() & 3) & ((address >> 16) & 15 == 0))


def store(address, words):
    """Shape 16x128b. Thread 4r + q has column q of each four, in lane r and then in lane r + 8."""
    assert len(words) in (2, 4, 8, 16, 32, 64, 128)
    lane = cute.arch.lane_idx()
    _require_own_strip(address)
    for i, word in enumerate(words):
        cell = _cell(address, _rank(), (lane >> 2) + 8 * (i % 2), 4 * (i // 2) + (lane & 3))
        ptx.store_global(cell, 4, [word])


def load(address, columns):
    """Shape 16x256b."""
    assert columns in (8, 16, 32, 64, 128, 256)
    lane = cute.arch.lane_idx()
    _require_own_strip(address)
    corners = [
        _cell(address, _rank(), (lane >> 2) + half, columns - 8 + 2 * (lane & 3)) for half in (0, 8)
    ]
    offsets = range(-4 * (columns - 8), 1, 32)
    return [word for offset in offsets for corner in corners for word in _read(corner + offset, 2)]


def wait_for_loads():
    ptx.assemble("fence.acq_rel.gpu;", [])


def _claims(work_id):
    return _atomic("exch.b32", 256 + 1 + work_id, 1) == 0


def first_id(ids):
    """Hopper starts a cancelled cluster anyway, so it finds its work taken."""
    own, mine = Int32(cute.arch.block_idx()[0]) // ids.size, Cell(Int32(0))
    require(ids.clusters < CLAIMS)
    with when(cute.arch.lane_idx() == 0):
        mine.value = select(_claims(own), own, ids.clusters)
    return cute.arch.shuffle_sync(mine.value, 0)


def try_cancel(response, barrier):
    """From the last cluster down, since the manual promises no order."""
    size, found = traced.cluster_size, Cell(Int32(-2))
    for _ in repeat_while(lambda: found.value == -2):
        candidate = Int32(cute.arch.grid_dim()[0]) // size - 1 - _atomic("add.s32", 256, 1)
        found.value = -1
        with when(candidate >= 0):
            found.value = select(_claims(candidate), candidate * size, -2)
    ptx.store_shared(response, 4, [found.value])
    ptx.assemble("fence.acq_rel.cta;", [])
    numbers.complete_bytes(barrier, 16)


def install(patch):
    for double in (allocate, free, copy_scales, multiply, commit, load, store, wait_for_loads):
        patch.setattr(tcgen05, double.__name__, double)
    patch.setattr(tcgen05, "wait_for_stores", wait_for_loads)
    patch.setattr(tcgen05, "fence", lambda side: None)
    patch.setattr(maths, "packed", lambda op, x, y: tuple(map(getattr(operator, op), x, y)))
    patch.setattr(launch_control, "try_cancel", try_cancel)
    patch.setattr(launch_control, "cancelled_cta", lambda response: ptx.load_shared(response, 4)[0])
    patch.setattr(launch_control.CancelledIds, "first", first_id, raising=False)

    # The scratch memory reaches the kernel as one more pointer.
    names, run, launcher_for = arguments.pointer_names, kernel._run, launch.launcher_for

    def run_with_scratch(context, scheduler):
        traced.scratch = context.arguments.pointers["scratch"]
        traced.cluster_size = context.config.cluster_size
        run(context, scheduler)

    def launcher_with_scratch(config):
        launcher, memory = launcher_for(config), scratch()

        def call(values, table, stream):
            if config.scheduler == "clc":
                memory.claims.zero_()
            launcher([memory.all.data_ptr(), *values], table, stream)

        return call

    patch.setattr(arguments, "pointer_names", lambda config: ["scratch", *names(config)])
    patch.setattr(kernel, "_run", run_with_scratch)
    patch.setattr(launch, "launcher_for", launcher_with_scratch)
