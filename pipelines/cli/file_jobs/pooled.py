"""Runs a batch of texts through a model that pools: what `embed` and `classify` share."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.job import FileJob, Record, requests_for
from pipelines.cli.terminal import note

if TYPE_CHECKING:
    from pipelines.engine.request import PoolingRequest


def run_pooled(
    job: FileJob,
    identity: Identity,
    make: Callable[[Any], "PoolingRequest"],
    describe: Callable[[list[float]], Record],
    *,
    show: Callable[[Record], None] = print,
    width: int | None = None,
) -> None:
    """With a `width`, the output may be an array."""
    from pipelines.engine.request import PoolingRequest
    from pipelines.runtime.replies import finished
    from pipelines.runtime.results import cut_mark

    hosted, began, count = identity.hosted, time.perf_counter(), 0

    def process(items: Iterator[Any]) -> Iterator[Record | Exception]:
        nonlocal count
        for reply in finished(hosted, requests_for(items, make)):
            if isinstance(reply, Exception):
                yield reply
            else:
                assert reply.vector is not None and isinstance(reply.request, PoolingRequest)
                count += 1
                yield describe(reply.vector.tolist()) | cut_mark(reply.request.truncated)

    failures = job.run(process, show, identity, width=width)
    seconds = time.perf_counter() - began
    note(f"{count} texts in {seconds:.2f} s: {count / seconds:.0f} texts/s")
    job.conclude(failures)
