"""The loads that unpack 4-bit and 6-bit elements: TMA's padded types, and `ldmatrix`."""

from cutlass import Int32, Int64, cute

from doubles.numbers import complete_bytes, in_cta, require
from qgemm.backends.common import tma
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import loop, when
from qgemm.backends.sm120 import instructions
from qgemm.frontend.formats.elements import ELEMENTS

GARBAGE = -1  # the manual leaves the padding uninitialised


class PaddingByThreads:
    """`.b4x16_p64` and `.b6x16_p32`: runs of 16 elements go to 16 bytes, in a 128-byte swizzle."""

    def __init__(self, setup, encoded, arguments):
        self.setup, self.tensor = setup, arguments.tensors[setup.tensor]
        self.ranks = range(arguments.config.cluster_size)

    @staticmethod
    def encode(setup, arguments):
        assert setup.box.length == 128
        return Int32(0)

    def prefetch_descriptor(self):
        pass

    def prefetch(self, work, row, column):
        pass

    def load(self, work, row, column, address, barrier, receivers, cache_policy=None):
        tensor, box, run = self.tensor, self.setup.box, 2 * ELEMENTS[self.tensor.storage.dtype].bits
        first, first_line = (row, column) if tensor.storage.order == "col" else (column, row)
        length, lines, stride = tensor.view.lines(tensor.storage.order)
        matrix = tensor.address(work.batch, 0)
        require((matrix % 32 == 0) & (stride % 32 == 0) & (stride % (run // 4) == 0))
        require((length % (8 * run) == 0) & (first % 128 == 0))
        if self.setup.ragged:
            matrix, lines = matrix + Int64(work.start) * stride, work.length
        if not self.setup.multicast:
            receivers = Int32(1) << cute.arch.block_idx_in_cluster()

        for index in loop(cute.arch.lane_idx(), 8 * box.lines, 32):
            line, byte = first_line + (index >> 3), (first // 16 + (index & 7)) * run
            source, inside = matrix + Int64(line) * stride + byte, (line < lines) & (byte < length)
            words = [ptx.load_global(source + i, 4, inside)[0] for i in range(0, run, 4)]
            words += [Int32(GARBAGE)] * (4 - len(words))
            for rank in self.ranks:
                with when((receivers >> rank) & 1 != 0):
                    place = in_cta(address + 16 * (index ^ ((index >> 3) & 7)), rank)
                    ptx.assemble(
                        "st.shared::cluster.v4.b32 [$0], {$1, $2, $3, $4};", [], place, *words
                    )
        ptx.assemble("fence.acq_rel.cluster;", [])
        cute.arch.sync_warp()
        with when((receivers >> cute.arch.lane_idx()) & 1 != 0):
            complete_bytes(in_cta(barrier.toint(), cute.arch.lane_idx()), 8 * box.lines * run)


def load_unpacking(address, bits):
    """Lane 8j + r addresses row r of matrix j. Lane 4r + q gets its elements 4q to 4q + 3."""
    lane, words = cute.arch.lane_idx(), []
    for matrix in range(4):
        start = cute.arch.shuffle_sync(address, 8 * matrix + (lane >> 2)) + (lane & 3) * (bits // 2)
        packed = sum(ptx.load_shared(start + i, 1)[0] << 8 * i for i in range(bits // 2))
        words.append(sum(((packed >> bits * i) & (2**bits - 1)) << 8 * i for i in range(4)))
    return words


def install(patch):
    patch.setattr(tma, "UnpackingMap", PaddingByThreads)
    patch.setattr(instructions, "load_unpacking", load_unpacking)
