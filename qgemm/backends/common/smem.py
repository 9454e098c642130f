"""A CTA's shared memory, laid out by the config's table, and its place in the cluster."""

from typing import Any

from cutlass import AddressSpace, Int32, Int64, Uint8, cute

from qgemm.planner.config.kernel import (
    K_BLOCK_BYTES,
    LINE_BYTES,
    SWIZZLE_PERIOD,
    Box,
    KernelConfig,
    OperandLoad,
)


def uniform(value: Any) -> Any:
    """A value that a whole warp shares. The shuffle stops ptxas from recomputing it in loops."""
    return Int32(cute.arch.make_warp_uniform(Int32(value)))


class SharedMemory:
    def __init__(self, config: KernelConfig) -> None:
        self._regions = config.region
        self._base = uniform(cute.arch.get_dyn_smem(Uint8, alignment=SWIZZLE_PERIOD).toint())

    def address(self, region: str) -> Any:
        return self._base + self._regions[region].offset

    def barriers(self, region: str) -> Any:
        return shared_pointer(Int64, self.address(region), 8)


def shared_pointer(dtype: Any, address: Any, alignment: int) -> Any:
    return cute.make_ptr(dtype, Int32(address), AddressSpace.smem, assumed_align=alignment)


def swizzle_bits(box: Box) -> int:
    return max(box.pitch // 16, 1).bit_length() - 1 if box.pitch <= LINE_BYTES else 0


def swizzled(offset: Any, box: Box) -> Any:
    """Where TMA keeps the byte at `offset` of a box: 16-byte chunks trade places by line."""
    return offset ^ ((offset >> 3) & (((1 << swizzle_bits(box)) - 1) << 4))


def block_offset(load: OperandLoad, block: int) -> int:
    """Where one instruction's stretch of K starts in a stage."""
    if not load.k_major:
        return block * K_BLOCK_BYTES // load.box.element_bytes * load.box.pitch
    layer, within = divmod(block * K_BLOCK_BYTES, load.box.pitch)
    return layer * load.extent * load.box.pitch + within


def matrix_strides(load: OperandLoad) -> tuple[int, int]:
    """The leading and the stride byte offset of a tensor-core descriptor for a staged operand."""
    eight_lines, next_box = 8 * load.box.pitch, load.depth * load.box.pitch
    if load.k_major:
        return 16, eight_lines
    return (next_box, eight_lines) if swizzle_bits(load.box) else (eight_lines, next_box)


def cluster_coordinates(config: KernelConfig) -> tuple[Any, Any]:
    """This CTA's place along M and along N. Ranks count along M, then N, then K."""
    down, across = config.cluster
    if down * across == 1:
        return 0, 0
    rank = cute.arch.block_idx_in_cluster()
    return rank & (down - 1), (rank >> (down.bit_length() - 1)) & (across - 1)


def k_rank(config: KernelConfig) -> Any:
    """Which part of its tile's K this CTA has, where the cluster splits it."""
    if config.cluster_k == 1:
        return 0
    return cute.arch.block_idx_in_cluster() // (config.cluster_size // config.cluster_k)


def multicast_mask(config: KernelConfig, load: OperandLoad) -> Any:
    """The CTAs that share this one's tile of an operand."""
    (height, width), (down, across) = config.cluster, cluster_coordinates(config)
    first = k_rank(config) * height * width
    if load.name == "a":
        return sum(1 << height * i for i in range(load.sharers)) << (first + down)
    return ((1 << height) - 1) << (first + across * height)
