"""What the routes share: the served models and the settings."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import fastapi

from kvcache.prefix import Caller
from pipelines.runtime.host import Host
from pipelines.serve.access import cache_scope, checked_key
from pipelines.serve.admission import RequestQueue
from pipelines.serve.fields import IgnoredLog, ignored_fields
from pipelines.serve.lineup import Entry
from pipelines.serve.metrics import Metrics
from pipelines.serve.preparation import PreparingThreads
from pipelines.serve.record import record_of
from pipelines.serve.refusals import WORKER_DIED
from pipelines.serve.responses import IGNORED_FIELDS, ApiError, add_notice
from pipelines.serve.schemas import ForModel
from pipelines.serve.served import Served, Task
from pipelines.serve.settings import ServerSettings


class Service:
    """Starts the host's thread, since the event loop cannot step a model itself."""

    def __init__(self, host: Host, lineup: Sequence[Entry], settings: ServerSettings) -> None:
        self.settings = settings
        self.started = int(time.time())
        # Each model has its own queue, so that a flood of requests to one refuses none to another.
        self._queues = {each.name: RequestQueue(each.hosted, settings.max_queue) for each in lineup if not each.parent}
        self.metrics = Metrics({name: queue.figures for name, queue in self._queues.items()})
        threads, defaults = PreparingThreads(), settings.default_options
        self.served: dict[str, Served] = {}
        for entry in lineup:
            queue = self._queues[entry.parent or entry.name]
            self.served[entry.name] = Served(entry, queue, self.metrics.of(entry.name), threads, defaults)
        self.crashed = False
        self.on_crash: Callable[[], None] = lambda: None
        self._host = host
        self._ignored = IgnoredLog()
        host.start(on_failure=self._crash)

    @property
    def refusal(self) -> ApiError | None:
        """Set once no more work is taken."""
        return next((queue.refusal for queue in self._queues.values() if queue.refusal), None)

    def stop(self) -> None:
        """Ends the requests that are left with an error, and waits for the step in progress."""
        self._close(ApiError(503, "the server is shutting down"))
        self._host.stop()

    def admit(self, body: ForModel, http: fastapi.Request, task: Task) -> Served:
        """Finds a request's model and its part of the prefix cache, and applies the rule for fields."""
        served = self.find(body.model, http, task)
        key = checked_key(http.headers, self.settings.keys)
        record_of(http.scope).caller = Caller(cache_scope(key, body.user, body.safety_identifier, salt=body.cache_salt))
        self.report_ignored(http, ignored_fields(body))
        return served

    def find(self, name: str | None, http: fastapi.Request, task: Task) -> Served:
        """Without a name, the last model that was made for the task; or the last of all, which may refuse."""
        if name is None:
            models = [served for served in self.served.values() if not served.parent]
            name = ([served for served in models if task in served.tasks] or models)[-1].name
        if name not in self.served:
            message = f"the model is not served: this server has {', '.join(map(repr, self.served))}, not {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")
        record_of(http.scope).model = name
        return self.served[name]

    def report_ignored(self, http: fastapi.Request, names: Iterable[str]) -> None:
        distinct = list(dict.fromkeys(names))
        self._ignored.log(distinct)
        add_notice(http.scope, IGNORED_FIELDS, distinct)

    def functions(self, http: fastapi.Request, tools: Any, kind: str) -> Any:
        """The tools of this type. Any other would have to run on the server, so it is skipped and reported."""
        if not isinstance(tools, list):
            return tools
        kinds = [(tool.get("type") or kind) if isinstance(tool, dict) else kind for tool in tools]
        self.report_ignored(http, (f"tools.{each}" for each in kinds if each != kind))
        return [tool for tool, each in zip(tools, kinds, strict=True) if each == kind]

    def _close(self, error: ApiError) -> None:
        for queue in self._queues.values():
            queue.close(error)

    def _crash(self) -> None:
        self.crashed = True
        self._close(ApiError(500, WORKER_DIED))
        self.on_crash()
