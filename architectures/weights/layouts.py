"""Rearranges a matrix's bytes into panels and back. `kernels/weights/panels.mojo` reads the result.

Only bits move, so packing loses nothing, and the layout is the same on every processor.
"""

import numpy as np

from architectures.weights.specs import PANEL, TensorInfo
from architectures.weights.types import WEIGHT_TYPES

_HALF = PANEL // 2


def row_order(info: TensorInfo) -> np.ndarray:
    """The row that each lane of each panel holds; -1 where the last panel is not full."""
    rows = info.shape[0]
    panels = info.stored_shape[0]
    if info.gated:  # The gate takes a panel's low half and what it multiplies the high half.
        gate = np.arange(panels * _HALF).reshape(panels, 1, _HALF)
        order = np.where(gate < rows // 2, np.concatenate([gate, gate + rows // 2], axis=1), -1)
    else:
        order = np.arange(panels * PANEL).reshape(panels, 2, _HALF)
        order[order >= rows] = -1
    if WEIGHT_TYPES[info.dtype].pairs_halves:
        order = order.transpose(0, 2, 1)
    return order.reshape(panels, PANEL)


def _move_fifth_bits(blocks: np.ndarray, start: int, *, back: bool = False) -> None:
    """In place. Code 4 * i + j is byte j of the kernels' word i, so its fifth bit becomes bit i of byte j."""
    field = blocks[..., start : start + 4]
    bits = np.unpackbits(field, axis=-1, bitorder="little")
    grid = bits.reshape(*bits.shape[:-1], *((4, 8) if back else (8, 4)))
    field[:] = np.packbits(grid.swapaxes(-1, -2).reshape(bits.shape), axis=-1, bitorder="little")


def pack(rows: np.ndarray, info: TensorInfo) -> np.ndarray:
    """From [rows, bytes of whole blocks] to [panels, bytes]."""
    weight_type = WEIGHT_TYPES[info.dtype]
    order = row_order(info)
    lanes = rows[order]
    lanes[order < 0] = 0
    blocks = lanes.reshape(len(order), PANEL, -1, weight_type.block_bytes)
    if weight_type.fifth_bits is not None:
        _move_fifth_bits(blocks, weight_type.fifth_bits)
    runs, start = [], 0
    for size, unit in weight_type.runs:
        words = np.ascontiguousarray(blocks[..., start : start + size]).view(f"u{unit}")
        side_by_side = np.ascontiguousarray(words.transpose(0, 2, 3, 1))
        runs.append(side_by_side.view(np.uint8).reshape(len(order), -1, size * PANEL))
        start += size
    return np.concatenate(runs, axis=2).reshape(info.stored_shape)


def unpack(panels: np.ndarray, info: TensorInfo) -> np.ndarray:
    """The inverse of `pack`."""
    weight_type = WEIGHT_TYPES[info.dtype]
    order = row_order(info)
    blocks = panels.reshape(len(order), -1, weight_type.block_bytes * PANEL)
    runs, start = [], 0
    for size, unit in weight_type.runs:
        words = np.ascontiguousarray(blocks[..., start : start + size * PANEL]).view(f"u{unit}")
        by_lane = words.reshape(len(order), -1, size // unit, PANEL).transpose(0, 3, 1, 2)
        runs.append(np.ascontiguousarray(by_lane).view(np.uint8))
        start += size * PANEL
    blocks = np.concatenate(runs, axis=3)
    if weight_type.fifth_bits is not None:
        _move_fifth_bits(blocks, weight_type.fifth_bits, back=True)
    lanes = blocks.reshape(len(order), PANEL, -1)
    rows = np.empty((info.shape[0], lanes.shape[2]), np.uint8)
    rows[order[order >= 0]] = lanes[order >= 0]
    return rows
