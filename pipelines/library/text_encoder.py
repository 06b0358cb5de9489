"""Hidden states for every token, within a memory bound that the caller sets."""

import math
import numbers
import threading
from collections.abc import Sequence

import numpy as np

from kvcache.params import Capacity, pages_for
from kvcache.prefix import AnyAdapter
from pipelines.checks import check_kind, check_number, is_list
from pipelines.errors import PipelinesError
from pipelines.models.compiled import Bucket
from pipelines.models.pooling import Segment
from pipelines.runtime.hosted import HostedModel
from pipelines.system.memory import available_memory, human_size

Shape = tuple[int, int]


class TextEncoder:
    """Made by a model's `text_encoder`. Safe to call from several threads.

    A bucket holds the attention buffers for up to a batch size and a length. A call uses the smallest that fits,
    and makes one if none does, until `freeze`. On a GPU, a bucket captures its graph and replays it.
    """

    def __init__(self, hosted: HostedModel, adapter: AnyAdapter | None, max_length: int, granularity: int) -> None:
        _check_size("granularity", granularity)
        self._hosted = hosted
        self._model = hosted.model
        self._adapter = adapter
        self._max_length = max_length
        self._granularity = granularity
        self._lock = threading.Lock()
        self._buckets: dict[Shape, Bucket] = {}
        self._reused = 0
        self._frozen = False

    @property
    def buckets(self) -> list[Shape]:
        """Each as (batch size, token length)."""
        return sorted(self._buckets)

    @property
    def buckets_created(self) -> int:
        return len(self._buckets)

    @property
    def buckets_reused(self) -> int:
        """Calls that found a bucket ready."""
        return self._reused

    def encode(self, segments: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """For each segment of token ids, a new float32 array of [its length, hidden]."""
        if not is_list(segments) or any(not is_list(segment) or not len(segment) for segment in segments):
            raise PipelinesError("each segment must be a list of token ids that is not empty")
        checked = [Segment(self._model.checked_ids(segment), adapter=self._adapter) for segment in segments]
        if not checked:
            return []
        with self._lock:
            shape = self._shape(len(checked), max(map(len, segments)))
            fitting = [each for each in self._buckets if each[0] >= shape[0] and each[1] >= shape[1]]
            if fitting:
                self._reused += 1
                bucket = self._buckets[min(fitting, key=math.prod)]
            else:
                bucket = self._make(shape)
        return self._hosted.encode(bucket, checked)

    def warmup(self, batch_size: int, token_length: int) -> None:
        """Makes this bucket and runs it full, so that its memory is taken now."""
        for name, value in (("batch_size", batch_size), ("token_length", token_length)):
            _check_size(name, value)
        with self._lock:
            shape = self._shape(batch_size, token_length)
            if shape not in self._buckets:
                longest = Segment([0] * min(shape[1], self._max_length))
                self._hosted.encode(self._make(shape), [longest] * batch_size)

    def freeze(self) -> None:
        """From now on, a shape that fits no bucket is refused."""
        self._frozen = True

    def _shape(self, batch_size: int, length: int) -> Shape:
        if length > self._max_length:
            raise PipelinesError(f"a segment has {length} tokens, but the encoder takes {self._max_length}")
        return batch_size, -(-length // self._granularity) * self._granularity

    def _make(self, shape: Shape) -> Bucket:
        if self._frozen:
            raise PipelinesError(f"the encoder is frozen, and the shape {shape} fits none of {self.buckets}")
        capacity = Capacity(shape[0] * pages_for(shape[1]), slots=shape[0])
        size = self._model.kv_params.size_in_bytes(capacity)
        if size > available_memory(self._model.options.gpu):
            raise PipelinesError(f"a bucket of {shape} needs {human_size(size)}, more memory than is available")
        self._buckets[shape] = Bucket(self._model.make_batcher(capacity), shape)
        return self._buckets[shape]


def _check_size(name: str, value: int) -> None:
    check_kind(name, value, numbers.Integral, "a whole number", optional=False)
    check_number(name, value, 1, whole=True)
