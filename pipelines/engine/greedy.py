"""Several greedy steps with next to no Python between them. A step's bookkeeping costs a fifth of a small pass."""

from collections.abc import Sequence

from pipelines.engine.job import Job
from pipelines.models.batcher import ModelInputs
from pipelines.models.decoder import DecoderModel
from pipelines.models.logprobs import HeadOutputs


def is_plain_greedy(model: DecoderModel, jobs: Sequence[Job]) -> bool:
    if model.options.speculate or any(job.reports_scores for job in jobs):
        return False
    if model.graphs.runs_ahead and any(job.request.sampling.grammar for job in jobs):
        return False  # A grammar often refuses the best token, and the later passes would run in vain.
    return all(job.request.sampling.is_plain_greedy for job in jobs)


def run_greedily(
    model: DecoderModel, jobs: Sequence[Job], inputs: ModelInputs, steps: int, deadline: float
) -> HeadOutputs:
    """Extends each job by its best tokens, until one needs more care. Returns the last pass's rows to choose from."""
    watched = frozenset[int]().union(*(job.request.sampling.watched_ids for job in jobs))
    grammars = {row: job.decoding.grammar for row, job in enumerate(jobs) if job.decoding.grammar}

    def accept(best: list[int]) -> bool:
        if not watched.isdisjoint(best) or not all(each.expects(best[row]) for row, each in grammars.items()):
            return False
        for row, each in grammars.items():
            each.advance(best[row])
        return True

    run = model.execute_greedily(inputs, steps, accept, deadline)
    for row, job in enumerate(jobs):
        job.decoding.contexts[0].tokens += (best[row] for best in run.tokens)
    return run.head
