"""Looks rows up in a packed matrix, so that a tied head and its embeddings are one tensor."""

import extensibility

from .common import BytePtr, FloatPtr, IntPtr, W, copy, load_up_to, store_up_to
from .tensors import Handle, IntVector, Matrix, OutMatrix, PackedMatrix, data
from .threads.pool import Ranges, ThreadPool
from .threads.sharing import NUMBER_WORK
from .weights.blocks import read_weights
from .weights.panels import HALF, PANEL, STRIPS, Strip

comptime _LOOKUP_WORK = 8 * NUMBER_WORK
"""A row's numbers lie apart in its panel."""


@fieldwise_init
struct _Lookup[weight_type: StaticString](Ranges):
    var result: FloatPtr  # [rows, size]
    var media: Optional[FloatPtr]  # [media rows, size]
    var base: Optional[FloatPtr]  # [rows, size]
    var ids: IntPtr
    var table: BytePtr
    var panel_bytes: Int
    var size: Int
    var shift: Int
    var scale: Float32

    def run(self, first: Int, end: Int):
        for row in range(first, end):
            var id = Int(self.ids[unsafe_offset=row])
            var target = self.result.unsafe_offset(row * self.size)
            if id < 0 and self.media:
                copy(target, self.media.value().unsafe_offset((-1 - id) * self.size), self.size)
                continue
            id = max(id, 0) + self.shift
            var strip = Strip.at(self.table, self.panel_bytes, id // PANEL * STRIPS + id % HALF // W)
            if id % PANEL < HALF:
                self._read[0](target, strip, id % W)
            else:
                self._read[1](target, strip, id % W)
            for i in range(0, self.size, W):
                var count = self.size - i
                var value = load_up_to(target.unsafe_offset(i), count) * self.scale
                if self.base:
                    value += load_up_to(self.base.value().unsafe_offset(row * self.size + i), count)
                store_up_to(target.unsafe_offset(i), value, count)

    @always_inline
    def _read[half: Int](self, target: FloatPtr, strip: Strip, lane: Int):
        for first in range(0, self.size, 4):
            var weights = read_weights[Self.weight_type, half](strip, first // 4)
            comptime for i in range(4):
                if first + i < self.size:
                    target[unsafe_offset=first + i] = weights[i][lane]


@extensibility.register("pipelines_embedding")
struct EmbeddingOp:
    """`table[ids + shift] * scale`, plus `base` if `adds`. If it `has_media`, the id -1 - i gives `media[i]`."""

    @staticmethod
    def execute[
        weight_type: StaticString, shift: Int, scale: Float32, has_media: Bool, adds: Bool
    ](
        result: OutMatrix,
        ids: IntVector,
        table: PackedMatrix,
        media: Matrix,
        base: Matrix,
        threads: Handle,
    ):
        var jobs = _Lookup[weight_type](
            data(result),
            Optional(data(media)) if has_media else None,
            Optional(data(base)) if adds else None,
            data(ids),
            data(table),
            table.dim_size(1),
            result.dim_size(1),
            shift,
            scale,
        )
        ThreadPool(threads).run_ranges(jobs, result.dim_size(0), jobs.size * _LOOKUP_WORK)
