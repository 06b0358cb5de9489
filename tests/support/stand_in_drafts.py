"""Each kind of draft, on stand-ins for its graphs. They check their inputs, and guess right but for some noise."""

import numpy as np

from kvcache.groups import PageGroup
from pipelines.engine.speculative.own_cache import MtpDraft, SeparateDraft
from pipelines.engine.speculative.shared_cache import AssistantDraft, QuantizedDraft
from pipelines.models.compiled import ModelOutputs
from pipelines.models.logprobs import HeadOutputs
from tests.support.stand_in import LOGITS, StandIn, bundle_of, graphs_of, state
from tests.support.states import expected, read_keys

KINDS = ["copy", "smaller", "mtp", "assistant"]
_NOISE = np.random.default_rng(1).standard_normal(LOGITS.shape, np.float32)


def make_draft(kind, model, noise, share=0.01, **own_cache):
    if kind == "copy":
        return _Copy(model, noise, share)
    if kind == "assistant":
        return _assistant(model, noise, share)
    own = (_Mtp if kind == "mtp" else _Smaller)(model, noise, share, **own_cache)
    return (MtpDraft if kind == "mtp" else SeparateDraft)(model, own)


def _head(states, noise):
    states = np.ravel(states).astype(int)
    return HeadOutputs.from_logits(LOGITS[states] + noise * _NOISE[states])


def _state_after(model, tokens):
    return state(expected(model.body, tokens), [])


class _Copy(QuantizedDraft):
    """As a real one, it leaves keys in the model's pages that are not the model's."""

    def __init__(self, model, noise, share):
        def forward(inputs, _):
            self._fed.append(inputs)
            hidden = model.forward(inputs).hidden
            return ModelOutputs(hidden, _head(hidden, noise))

        self._fed = []
        super().__init__(model, bundle_of(share), graphs_of(forward))

    def finish(self):
        while self._fed:
            inputs = self._fed.pop()
            self.model.forward(inputs.having(tokens=np.full(len(inputs.sequences), 99)))
        super().finish()


def _assistant(model, noise, share):
    texts = []  # A state of its own is minus the number of one of these.

    def forward(inputs, _):
        arrays, first = inputs.arrays, len(texts)
        for row, sequence in enumerate(inputs.sequences):
            length, given = arrays["lengths"][row], int(arrays["states"][row, 0])
            assert length == arrays["positions"][row] == sequence.length
            for number, (spec, group) in enumerate(zip(model.cache.params.groups, model.cache.groups, strict=True)):
                if spec.layers and isinstance(group, PageGroup):
                    start, table = max(length + 1 - spec.window, 0) if spec.window else 0, arrays[f"table.{number}"]
                    assert read_keys(group, table[row].tolist(), start, length) == sequence.tokens[start:length]
            assert given < 0 or given == _state_after(model, sequence.tokens)
            texts.append([*(texts[-given - 1] if given < 0 else sequence.tokens), int(arrays["tokens"][row])])
        hidden = -np.arange(first + 1, len(texts) + 1, dtype=np.float32)[:, None]
        return ModelOutputs(hidden, _head([_state_after(model, text) for text in texts[first:]], noise))

    return AssistantDraft(model, bundle_of(share), graphs_of(forward, counting=()))


class _Smaller(StandIn):
    def __init__(self, model, noise, share, *, pages=64, max_length=1000, body=None, **options):
        super().__init__(model.tokenizer, pages, model.max_batch_size, body or model.body, **options)
        self.model, self.noise, self.max_length, self.bundle = model, noise, max_length, bundle_of(share)

    def head(self, hidden):
        return _head(hidden, self.noise)


class _Mtp(_Smaller):
    """It never sees a text's first token, which is 3 or 4, and so finds that from the states."""

    def __init__(self, *given, **options):
        super().__init__(*given, body=("full",), **options)

    def forward(self, inputs, head_rows=()):
        arrays, hidden = inputs.arrays, super().forward(inputs).hidden
        assert len(arrays["states"]) == len(hidden)
        for i, row in enumerate(inputs.row_offsets[1:] - 1):
            seen = read_keys(self.cache.primary, arrays["table.0"][i].tolist(), 0, arrays["lengths"][i])
            texts = ([first, *seen] for first in (3, 4))
            fitting = [text for text in texts if _state_after(self.model, text[:-1]) == arrays["states"][row, 0]]
            assert fitting
            hidden[row] = _state_after(self.model, fitting[0])
        return ModelOutputs(hidden, self.head(hidden[list(head_rows)]) if head_rows else None)
