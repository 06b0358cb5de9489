"""Runs a batch of texts through a model that pools: what `embed` and `classify` share."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pipelines.cli.batch import Batch, Record, requests_for
from pipelines.cli.terminal import note

if TYPE_CHECKING:
    from pipelines.engine.request import PoolingRequest
    from pipelines.runtime.hosted import HostedModel


def run_pooled(
    batch: Batch,
    hosted: "HostedModel",
    make: Callable[[Any], "PoolingRequest"],
    describe: Callable[[list[float]], Record],
    task: tuple[str, object],
    *,
    show: Callable[[Record], None] = print,
    width: int | None = None,
) -> None:
    """`task` is the command's name and its options. With a `width`, the output may be an array."""
    from pipelines.runtime.replies import finished

    began, count, cuts = time.perf_counter(), 0, 0

    def count_and_make(item: Any) -> "PoolingRequest":
        nonlocal count, cuts
        request = make(item)
        count += 1
        cuts += request.truncated
        return request

    def process(items: Iterator[Any]) -> Iterator[Record | Exception]:
        for reply in finished(hosted, requests_for(items, count_and_make)):
            if isinstance(reply, Exception):
                yield reply
            else:
                assert reply.vector is not None
                yield describe(reply.vector.tolist())

    name, options = task
    manifest = hosted.model.bundle.weights.manifest
    adapter = hosted.model.adapter and hosted.model.adapter.key
    identity = (name, manifest.contents, manifest.encoding, adapter, hosted.model.max_length, options)
    failures = batch.run(process, show, identity, width)
    hosted.pooling_builder.warn_of_cuts(cuts)
    seconds = time.perf_counter() - began
    note(f"{count} texts in {seconds:.2f} s: {count / seconds:.0f} texts/s")
    batch.conclude(failures)
