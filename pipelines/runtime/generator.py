"""A hosted model that generates, with what may be done to its cache and its weights between steps."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from architectures.backends.backend import PORTABLE
from kvcache.manager import KVCacheManager
from kvcache.prefix import AnyAdapter
from pipelines.bundle.drafts import find_draft
from pipelines.bundle.resolve import Bundle
from pipelines.checkpoints.unsupported_settings import check_settings
from pipelines.checks import PathLike, as_bytes, as_tuple
from pipelines.engine.engine import Engine
from pipelines.engine.speculative.loading import load_draft
from pipelines.errors import InterruptedRequestError, OptionError, PipelinesError, UnloadedError, user_errors
from pipelines.models.base import Allowance
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.options import DISK_CACHE_SIZE, LoadOptions
from pipelines.prompts.requests import RequestBuilder
from pipelines.runtime.hosted import HostedModel, Statistics
from pipelines.runtime.weights import LiveWeights
from pipelines.system.atomic import PRIVATE, check_writable, staged_file
from pipelines.version import __version__

if TYPE_CHECKING:
    from kvcache.disk import DiskCache
    from kvcache.disk_folder import DiskFolder

_RESET = "the model was reset during this request"
_log = logging.getLogger("pipelines")


class HostedGenerator(HostedModel):
    model: DecoderModel
    _engine: Engine

    def __init__(
        self, bundle: Bundle, options: LoadOptions, allowance: Allowance, wake_host: Callable[[], None]
    ) -> None:
        check_settings(bundle.name, bundle.contents, as_tuple(options.ignore_setting))
        model_type = Seq2SeqModel if bundle.plan.body.attends_to_source else DecoderModel
        self.model = model_type(bundle, options, allowance)
        self._disk_folder = _disk_folder(options)
        draft = find_draft(bundle, options, self.model.spare_memory - self.model.cache_bytes)
        self.model.load_model()
        self.draft = load_draft(self.model, draft) if draft else None
        self.builder = RequestBuilder(self.model)
        self.weights = LiveWeights(self.model)
        super().__init__(self.model, wake_host)

    @property
    def cache_bytes(self) -> int:
        return super().cache_bytes + (self.draft.cache_bytes if self.draft else 0)

    def statistics(self) -> Statistics:
        if not self.is_loaded:
            return Statistics()
        engine, pool = self._engine, self.model.cache.primary.pool
        return Statistics(
            running=len(engine.scheduler.running),
            pages=pool.size,
            pages_in_use=pool.in_use,
            preemptions=engine.scheduler.preemptions,
            guessed_tokens=engine.proposer.guessed_tokens,
            accepted_tokens=engine.proposer.accepted_tokens,
        )

    def configure(self, max_length: int | None = None, max_batch_size: int | None = None) -> None:
        """Starts over with an empty cache."""
        with self.between_steps():
            if not self.is_loaded:
                raise UnloadedError(self.name)
            self._restart(InterruptedRequestError(_RESET), max_length, max_batch_size)

    def replace_weights(self, weights: Mapping[str, np.ndarray] | PathLike) -> None:
        with self.between_steps():
            self.weights.replace(weights)
            self._restart(InterruptedRequestError(_RESET))

    def need_decoder(self, what: str) -> None:
        if self.builder.has_encoder:
            raise PipelinesError(f"{what} needs a decoder, but {self.name} is an encoder-decoder")

    @user_errors()
    def check_snapshot_target(self, path: Path) -> None:
        """Lets a command fail before its work, not after."""
        from kvcache.snapshot import shape_of
        from kvcache.snapshot_file import is_snapshot

        shape_of(self._prefix_cache())
        check_writable(path)
        if path.exists() and path.stat().st_size and not is_snapshot(path):
            raise PipelinesError(f"{path} exists and is not a cache snapshot; choose another file")

    @user_errors()
    def save_snapshot(self, path: Path, adapter: AnyAdapter | None, max_position: int | None = None) -> int:
        from kvcache import snapshot

        self.check_snapshot_target(path)
        with self.between_steps(), staged_file(path, mode=PRIVATE) as staging:
            return snapshot.dump(
                self._prefix_cache(), staging, self._snapshot_name(adapter), max_position, adapter=adapter
            )

    @user_errors()
    def load_snapshot(
        self,
        path: Path,
        adapter: AnyAdapter | None,
        max_position: int | None = None,
        *,
        served_to: Sequence[bytes] = (),
    ) -> int:
        from kvcache import snapshot

        with self.between_steps():
            added, dropped = snapshot.load(
                self._prefix_cache(),
                path,
                self._snapshot_name(adapter),
                max_position,
                former=() if adapter or self._is_portable else self.weights.former_fingerprints,
                adapter=adapter,
                served_to=served_to,
                on_accepted=self._stop_writing_to_disk,
            )
        if dropped:
            _log.warning("%d tokens of %s found no room in the KV cache.", dropped, path)
        return added

    def _stop_writing_to_disk(self) -> None:
        """Another release or processor may have given a snapshot other bits."""
        if self._engine.disk:
            self._engine.disk.is_read_only = True
            _log.warning("Beside a snapshot, the disk cache is read but not written.")

    @property
    def _is_portable(self) -> bool:
        return self.model.bundle.plan.backend == PORTABLE

    def _snapshot_name(self, adapter: AnyAdapter | None) -> str:
        """The two backends round differently, so neither takes the other's keys and values."""
        name = self.weights.fingerprint + (f":{adapter.key.hex()}" if adapter else "")
        return f"{name}:naive" if self._is_portable else name

    def _expect_others(self) -> None:
        self._engine.expects_others = True

    def _free(self) -> None:
        if self._engine.disk:
            self._engine.disk.close()
        self.draft = None
        super()._free()

    def _new_engine(self) -> Engine:
        return Engine(self.model, self.draft, self._new_disk_cache())

    def _new_disk_cache(self) -> "DiskCache | None":
        """Other weights, kernels or instructions give other bits, so they find nothing of each other's."""
        if self._disk_folder is None or not self.is_loaded:
            return None
        from kvcache.disk import DiskCache

        graphs = self.model.bundle.find_graphs().manifest.graphs
        return DiskCache(self._disk_folder, self.model.cache, f"{__version__} {self.weights.fingerprint} {graphs}")

    def _restart(self, error: PipelinesError, max_length: int | None = None, max_batch_size: int | None = None) -> None:
        if self.is_loaded:
            self.model.configure(max_length or self.model.max_length, max_batch_size or self.model.max_batch_size)
        if self.draft:
            self.draft.reset()
        super()._restart(error)

    def _prefix_cache(self) -> KVCacheManager:
        self.need_decoder("a cache snapshot")
        if self.model.options.gpu is not None:
            raise OptionError("devices", "puts the cache on a GPU, which has no snapshots")
        if not self.model.cache.prefix_cache:
            raise PipelinesError("a snapshot holds the prefix cache, which is turned off")
        return self.model.cache


def _disk_folder(options: LoadOptions) -> "DiskFolder | None":
    if options.disk_cache is None:
        return None
    from kvcache.disk_folder import DiskFolder

    path = Path(options.disk_cache).expanduser().absolute()
    try:
        return DiskFolder(path, as_bytes("disk_cache_size", options.disk_cache_size or DISK_CACHE_SIZE))
    except OSError as error:
        raise OptionError("disk_cache", f"cannot be kept in {path}: {error.strerror or error}") from error
