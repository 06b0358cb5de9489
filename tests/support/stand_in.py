"""A stand-in model, whose every output depends on all that it reads from the cache, and a loop that drives it."""

import itertools
import random
from types import SimpleNamespace

import numpy as np

from architectures.backends.backend import CPU
from architectures.weights.specs import TensorInfo
from pipelines.engine.events import Error
from pipelines.engine.request import Request
from pipelines.engine.sampling import Sampling
from pipelines.models.batcher import Batcher
from pipelines.models.compiled import GreedyRun, ModelOutputs
from pipelines.models.decoder import Seq2SeqModel
from pipelines.models.logprobs import HeadOutputs
from pipelines.options import LoadOptions
from pipelines.runtime.replies import Reply
from tests.support.states import make_cache, read_keys, run_token

STATES = 1009
LOGITS = np.random.default_rng(0).standard_normal((STATES, 24), np.float32)
LOGITS[:, 3:5] += 2.5  # So that texts repeat themselves, and guesses sometimes hold.


def state(seen, source):
    return hash((*source, -1, *seen)) % STATES


def bundle_of(share):
    """With that share of the model's weights."""
    size, body = share * 10**9, SimpleNamespace(tensors={"head": TensorInfo("float32", "panels", (24, 32))})
    tensors = {"layers": SimpleNamespace(size=size)}
    plan = SimpleNamespace(skips_rows=False, body=body, tensors=tensors, backend=CPU, weight_bytes=0)
    return SimpleNamespace(weight_bytes=size, plan=plan)


def graphs_of(forward, head=None, counting=("positions", "lengths")):
    """With the loop of the CPU's graphs, which changes no other inputs between passes than these."""

    def run_greedily(inputs, greedy):
        rows, tokens, margins, states = len(inputs.sequences), [], [], []
        while True:
            outputs = forward(inputs, range(rows))
            states.append(outputs.hidden)
            best, margin = outputs.head.top_ids[:, 0], -np.diff(outputs.head.top_logits[:, :2])[:, 0]
            is_sure = np.isfinite(outputs.head.normalizers).all() and margin.min() >= greedy.least_margin
            if len(states) == greedy.passes or not is_sure or not greedy.watched.isdisjoint(best.tolist()):
                trail = np.array(tokens, np.int32).reshape(-1, rows), np.reshape(margins, (-1, rows))
                return GreedyRun(*trail, np.stack(states), outputs.head)
            tokens.append(best)
            margins.append(margin)
            moved = {name: inputs.arrays[name] + 1 for name in counting}
            inputs = inputs.having(tokens=best, states=outputs.hidden, **moved)

    return SimpleNamespace(forward=forward, head=head, run_greedily=run_greedily)


class StandIn(Seq2SeqModel):
    def __init__(self, tokenizer, pages, batch_size=8, body=("full",), prefix_cache=True, slots=6, **options):
        self.tokenizer, self.max_batch_size, self.options = tokenizer, batch_size, LoadOptions(**options)
        self._graphs = graphs_of(self.forward, lambda hidden: self.head(hidden))
        self._batcher = Batcher(make_cache(body, pages, slots=slots, prefix_cache=prefix_cache))
        self._single_token_offsets = np.arange(batch_size + 1, dtype=np.int32)
        self.body, self.passes = body, []
        self.config = SimpleNamespace(vocab_size=LOGITS.shape[1])
        self.bundle = bundle_of(share=1)

    def shares_adapters(self, other):
        return True

    def forward(self, inputs, head_rows=()):
        assert len(inputs.sequences) <= self.max_batch_size
        arrays, hidden = inputs.arrays, []
        self.passes.append(len(arrays["tokens"]))
        for i, (start, end) in enumerate(itertools.pairwise(arrays["row_offsets"])):
            source = []
            if inputs.sources:
                shared = arrays["source_offsets"].searchsorted(start, "right") - 1
                table, length = arrays["source_table.0"][shared], arrays["source_lengths"][shared]
                source = read_keys(self.cache.primary, table.tolist(), 0, length)
            tables = [arrays.get(f"table.{number}") for number in range(len(self.cache.groups))]
            tables = [None if table is None else table[i].reshape(-1).tolist() for table in tables]
            saves = arrays.get(f"saves.{len(tables) - 1}", [-1] * end)
            for row in range(start, end):
                seen = run_token(self.cache, tables, arrays["positions"][row], int(arrays["tokens"][row]), saves[row])
                hidden.append([state(seen, source)])
        hidden = np.array(hidden, np.float32)
        return ModelOutputs(hidden, self.head(hidden[list(head_rows)]) if head_rows else None)

    def head(self, hidden):
        return HeadOutputs.from_logits(LOGITS[hidden[:, 0].astype(int)])


def request(tokens, new, *, source=(), echo=False, logprobs=1, **sampling):
    sampling = Sampling(max_new_tokens=new, **sampling)
    echoed = [b""] * len(tokens) if echo else None
    return Request(tokens=tokens, source=list(source), sampling=sampling, logprobs=logprobs, echo=echoed)


def words(count, seed):
    return random.Random(seed).choices(range(5, 24), k=count)


def drive(engine, arrivals, departures=(), owners=None):
    """Each is a list of (step, request). Returns the replies of the requests that ended."""
    replies, left = {each: Reply(each) for _, each in arrivals}, set()
    for step in range(5000):
        for each in (each for when, each in arrivals if when == step):
            engine.add(each, owners[each] if owners else each)
        for each in (each for when, each in departures if when == step):
            engine.cancel(each)
            left.add(each)
        if all(reply.end or each in left for each, reply in replies.items()):
            return {each: reply for each, reply in replies.items() if reply.end}
        for event in engine.step():
            assert not isinstance(event, Error)
            replies[event.request].absorb(event)
    raise AssertionError("the engine makes no progress")
