"""Prologues and cases that the CPU tests and the GPU tests share."""

import torch

import qgemm
import qgemm.language as ql


@qgemm.prologue
def two_bit(codes, scale: ql.Blocks(64, 1), levels: ql.Table):
    return levels[codes] * scale


@qgemm.prologue
def normalised(x, gain: ql.PerColumn, factor: ql.PerRow, shift: ql.Scalar = 1.5):
    return x * gain * factor + shift


@qgemm.prologue
def positional(x, tile: ql.Tile, blocks: ql.Blocks(3, 5)):
    place = ql.row_index() % 3 - ql.column_index() % 4 + ql.group_index()
    return x + tile * blocks + place


def integers(*shape, low=-2, high=3, dtype=torch.bfloat16):
    """Small enough for every step to be exact."""
    return torch.randint(low, high, shape).to(dtype)


def spread(blocks, rows, columns, shape):
    whole = blocks.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return whole[..., : shape[-2], : shape[-1]]
