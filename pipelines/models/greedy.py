"""A run of greedy steps, with next to no Python between them.

Each pass pushes the interpreter out of the processor's caches, so that a step's ordinary bookkeeping takes a fifth as
long as a small model's pass. Here the inputs are bound once and advanced in place, and the books are kept afterwards.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from max.driver import Buffer

from architectures.strategies.base import Batcher, ModelInputs
from architectures.strategies.paged.batcher import RaggedBatcher
from pipelines.models.compiled import CompiledGraphs
from pipelines.models.logprobs import HeadOutputs

Take = Callable[[list[int]], bool]
"""Says whether every sequence takes its best token, and goes on."""


@dataclass(frozen=True)
class GreedyRun:
    tokens: list[list[int]]
    """For each sequence, the best token of every pass but the last."""
    head: HeadOutputs
    """Of the last pass, with a row for each sequence. The caller chooses from it."""


def run_greedily(
    graphs: CompiledGraphs, batcher: RaggedBatcher, inputs: ModelInputs, steps: int, take: Take, deadline: float
) -> GreedyRun:
    """Feeds each sequence its best token, and extends its cache. `inputs` have one token a sequence, and are used up.

    A pass is the last if its best tokens are not taken, or if its output is not finite.
    """
    rows = np.arange(len(inputs.sequences), dtype=np.int32)
    execute = graphs.prepare(inputs.graph, inputs.arrays | {"head_rows": rows})
    states, chosen = [], []
    while True:
        hidden, *head = execute()
        states.append(hidden)
        _, normalizers, top_ids, _ = head
        best = top_ids.to_numpy()[:, 0].tolist()
        is_over = len(states) == steps or time.perf_counter() > deadline
        if is_over or not math.isfinite(sum(normalizers.to_numpy().tolist())) or not take(best):
            break
        chosen.append(best)
        batcher.advance(inputs, best)

    tokens = _commit(batcher, inputs, chosen, states)
    return GreedyRun(tokens, HeadOutputs(*(result.to_numpy() for result in head)))


def run_greedily_on_device(
    graphs: CompiledGraphs, batcher: Batcher, inputs: ModelInputs, steps: int, take: Take, deadline: float
) -> GreedyRun:
    """As `run_greedily`, but each pass reads the best tokens of the one before on the device.

    Nothing comes to the host until all passes are queued. Those after the last that counts have then run in vain.
    """
    arrays, head_inputs = inputs.arrays, batcher.head_inputs(len(inputs.sequences))
    passes = []
    while True:
        (hidden,) = graphs.run(inputs.graph, arrays)
        logits, best, means = graphs.run("head", {"hidden": hidden, **head_inputs})
        passes.append((hidden, logits, best, means))
        if len(passes) == steps or time.perf_counter() > deadline:
            break
        arrays = batcher.fed_back(inputs, best, len(passes))

    chosen = []
    for _, _, best, means in passes[:-1]:
        ids = best.to_numpy().tolist()
        if not np.isfinite(means.to_numpy()).all() or not take(ids):
            break
        chosen.append(ids)
    tokens = _commit(batcher, inputs, chosen, [hidden for hidden, *_ in passes[: len(chosen) + 1]])
    _, logits, _, _ = passes[len(chosen)]
    return GreedyRun(tokens, HeadOutputs.from_logits(logits.to_numpy()))


def _commit(batcher: Batcher, inputs: ModelInputs, chosen: list[list[int]], states: list[Buffer]) -> list[list[int]]:
    """Takes each pass's tokens and states. Returns each sequence's tokens."""
    tokens = [[best[row] for best in chosen] for row in range(len(inputs.sequences))]
    by_sequence = np.stack([each.to_numpy() for each in states], axis=1)
    for sequence, first, later, hidden_states in zip(inputs.sequences, inputs.chunks, tokens, by_sequence, strict=True):
        batcher.cache.commit(sequence, [*first, *later], hidden_states)
    return tokens
