"""The owner of a process's models: it gives each its threads and memory, and can step them all in the background."""

import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from pipelines.bundle.drafts import find_draft
from pipelines.bundle.export import check_target, export_bundle
from pipelines.bundle.resolve import Bundle, resolve
from pipelines.checkpoints.uses import Use
from pipelines.errors import user_errors
from pipelines.models.base import Allowance
from pipelines.models.pooling import PoolingModel
from pipelines.options import LoadOptions
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.hosted import HostedModel
from pipelines.runtime.turns import Turns
from pipelines.system.cores import most_threads, usual_threads
from pipelines.system.forks import check_not_forked
from pipelines.system.memory import available_memory, check_weights_fit

_log = logging.getLogger("pipelines")


@user_errors()
def find(model: str | None, options: LoadOptions, use: Use | None = None) -> Bundle:
    """What `Host.load` takes. A client may look at its task first, before anything is compiled."""
    if options.save_to_serialized_model_path is not None:
        check_target(Path(options.save_to_serialized_model_path).expanduser())
    return resolve(model, options, use=use)


class Host:
    """Models may be loaded and unloaded while others run. One that no client has any more is dropped too."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[HostedModel]] = []
        self._registering = threading.Lock()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopping = False

    @property
    def models(self) -> list[HostedModel]:
        return [model for reference in self._models if (model := reference())]

    def load(self, bundle: Bundle, options: LoadOptions) -> HostedModel:
        return self.load_together([(bundle, options)])[0]

    @user_errors()
    def load_together(self, wanted: Sequence[tuple[Bundle, LoadOptions]]) -> list[HostedModel]:
        """Under one budget: those that generate get equal parts of the memory that all the weights leave."""
        check_not_forked()
        bundles = [bundle for bundle, _ in wanted]
        available = min(available_memory(options.gpu) for _, options in wanted)
        weights = sum(bundle.plan.weight_bytes for bundle in bundles)
        check_weights_fit(" and ".join(bundle.name for bundle in bundles), weights, available)
        parts = max(sum(bundle.task == "generate" for bundle in bundles), 1)
        promised = sum(hosted.cache_bytes for hosted in self.models) // parts
        loaded = []
        for bundle, options in wanted:
            memory = bundle.plan.weight_bytes + (available - weights) // parts
            loaded.append(self._load(bundle, options, Allowance(_threads(options), memory, promised)))
        return loaded

    def start(self, on_failure: Callable[[], None]) -> None:
        """From now on a thread steps the models in turn, for clients that cannot block. A step that fails ends it."""
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=[on_failure], name="pipelines-worker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step in progress."""
        self._stopping = True
        self._wake()
        if self._thread:
            self._thread.join()

    def _load(self, bundle: Bundle, options: LoadOptions, allowance: Allowance) -> HostedModel:
        hosted: HostedModel
        if bundle.task == "generate":
            hosted = HostedGenerator(bundle, options, allowance, self._wake)
        else:
            hosted = HostedModel(PoolingModel(bundle, options, allowance), self._wake)
        with self._registering:
            self._models = [weakref.ref(model) for model in (*self.models, hosted)]
        if options.save_to_serialized_model_path is not None:
            export_bundle(bundle, Path(options.save_to_serialized_model_path), find_draft(bundle, options))
        return hosted

    def _wake(self) -> None:
        if self._thread and self._wakeups.empty():
            self._wakeups.put(None)

    def _run(self, on_failure: Callable[[], None]) -> None:
        turns = Turns[HostedModel]()
        try:
            while not self._stopping:
                if not self._step_next(turns):
                    self._wakeups.get()
        except BaseException:
            _log.exception("The worker has died.")
            on_failure()

    def _step_next(self, turns: Turns[HostedModel]) -> bool:
        """Says whether any model had work."""
        busy = [hosted for hosted in self.models if hosted.has_work]
        if busy:
            hosted, began = turns.next(busy), time.perf_counter()
            hosted.step()
            turns.charge(hosted, time.perf_counter() - began)
        return bool(busy)


def _threads(options: LoadOptions) -> int:
    cores = most_threads()
    if options.threads and options.threads > cores:
        _log.warning("Using %d threads, not %d: this process may use no more cores.", cores, options.threads)
    return min(options.threads or usual_threads(), cores)


HOST = Host()
