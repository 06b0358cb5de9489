import functools
from dataclasses import replace

import numpy as np
import pytest

import pipelines
from dataprocessing.tokenizer import Tokenizer
from pipelines.engine.sampling import Sampler
from tests.support.agents import (
    with_template,
)
from tests.support.checkpoints import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    byte_tokenizer().save(str(path))
    return Tokenizer(path, {})


@pytest.fixture(scope="module")
def load(tiny_llama, tmp_path_factory):
    @functools.cache
    def load(name, as_tokens=True):
        folder = with_template(tiny_llama, tmp_path_factory.mktemp("agent") / "model", name, as_tokens=as_tokens)
        return pipelines.load(folder)

    return load


@pytest.fixture
def say(monkeypatch):
    """Generates with a model that wants this text's tokens, one at each step, and then the end."""
    choose = Sampler.choose

    def say(model, text, prompt="Hi", stream=False, **options):
        script = [*(model.tokenize(text) if isinstance(text, str) else text), *model.tokenize("<|im_end|>")]

        def scripted(sampler, head, row, context, *banned):
            logits = np.zeros_like(head.logits)
            logits[row, script[-1]] = 1
            logits[row, script[min(context.generated, len(script) - 1)]] = 50
            return choose(sampler, replace(head, logits=logits), row, context, *banned)

        monkeypatch.setattr(Sampler, "choose", scripted)
        options = {"temperature": 0.01, "seed": 0, "max_new_tokens": 200, **options}
        return (model.stream if stream else model.generate)(prompt, **options)

    return say
