"""Runs real drafts: within replies, or pass by pass."""

import numpy as np

from pipelines.models.compiled import Greedy
from pipelines.models.context import TextContext
from tests.support.checkpoints import random_ids

PROMPTS = [random_ids(count, count) for count in (5, 31, 70)]
_LONG = {"max_new_tokens": 60, "ignore_eos": True}
_STYLES = [
    _LONG,
    _LONG | {"logprobs": 3, "echo": True},
    _LONG | {"temperature": 0.8, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 0},
    {"max_new_tokens": 40, "temperature": 1.0, "seed": 2, "json_schema": {"type": "array", "minItems": 9}},
]


def answers(model, prompts=PROMPTS):
    replies = [reply for style in _STYLES for reply in model.generate(prompts, **style)]
    return [(reply.token_ids, reply.logprobs) for reply in replies]


def accepted(model):
    return model._hosted.statistics().accepted_tokens


def draft_passes(loaded, tokens, guesses, panels=(), passes=1):
    """The draft's runs once the model has chosen the last of these tokens, and then after each of these guesses."""
    model, draft, steps = loaded._hosted.model, loaded._hosted.draft, (len(guesses) + 1) * passes
    context = TextContext(list(tokens), len(tokens) - 1, model.cache.claim())
    assert model.cache.reserve(context.held, len(tokens) + steps)
    model.execute(model.prepare_initial_token_inputs([context.held], [tokens[:-1]]))
    assert draft.prepare([context], steps)
    runs = [draft.begin([context], np.array(panels, np.int32), Greedy(passes))]
    runs += [draft.go_on([guess], Greedy(passes)) for guess in guesses]
    draft.finish()
    model.cache.release(context.held)
    context.cache = None
    return runs
