"""The further bodies of a model, which turn pictures or sounds into rows of its hidden size."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcache.media import Media
from pipelines.errors import PipelinesError

Tower = Callable[[Any], np.ndarray]
"""From a picture's or a sound's data to float32 [rows, hidden]."""


class Towers:
    def __init__(self, hidden_size: int) -> None:
        self.by_kind: dict[str, Tower] = {}
        self._hidden_size = hidden_size
        self._encoded = weakref.WeakValueDictionary[bytes, np.ndarray]()  # For as long as any request has them

    def encode(self, media: Media) -> None:
        """Sets its embeddings, and checks them: the kernels read as many rows as it has placeholders."""
        if media.kind not in self.by_kind:
            raise PipelinesError(f"this model takes no {media.kind}")
        embeddings = self._encoded.get(media.key)
        if embeddings is None:
            embeddings = np.asarray(self.by_kind[media.kind](media.data), np.float32)
        wanted = media.rows, self._hidden_size
        if embeddings.shape != wanted:
            raise PipelinesError(f"the {media.kind} was encoded as {embeddings.shape}, but the prompt needs {wanted}")
        media.embeddings = self._encoded[media.key] = embeddings
