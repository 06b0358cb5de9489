"""transformers in float32."""

import functools

import numpy as np
import torch
import transformers

from benchmarks.workloads import PROSE

torch.set_grad_enabled(False)
transformers.logging.disable_progress_bar()


@functools.lru_cache(2)
def model(name, auto="AutoModelForCausalLM"):
    loaded = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).eval()
    if getattr(loaded.config, "attn_logit_softcapping", None):  # The usual attention leaves the cap out.
        loaded.set_attn_implementation("eager")
    if any(".experts" in module for module, _ in loaded.named_modules()):  # The usual way refuses awkward sizes.
        loaded.set_experts_implementation("eager")
    return loaded


@functools.cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def prose_ids(name, count):
    return tokenizer(name).encode(PROSE[: 8 * count], add_special_tokens=False)[:count]


def logits(name, ids):
    return model(name)(torch.tensor([ids])).logits[0].numpy()


def picked(rows, ids):
    return torch.as_tensor(rows).log_softmax(-1).numpy()[np.arange(len(ids)), ids]


def logprobs(name, ids):
    """Of each token but the first."""
    return picked(logits(name, ids)[:-1], ids[1:])


def generate(name, ids, **options):
    return model(name).generate(torch.tensor([ids]), do_sample=False, **options)[0, len(ids) :].tolist()


def translate(name, ids, **options):
    return model(name, "AutoModelForSeq2SeqLM").generate(torch.tensor([ids]), **options)[0, 1:].tolist()


def target_logprobs(name, source, target):
    outputs = model(name, "AutoModelForSeq2SeqLM")(torch.tensor([source]), labels=torch.tensor([target]))
    return picked(outputs.logits[0], target)


def hidden_states(name, ids, auto="AutoModel"):
    return model(name, auto)(torch.tensor([ids])).last_hidden_state[0].numpy()


def assert_close(ours, theirs, tolerance=1e-3):
    np.testing.assert_allclose(np.array(ours, np.float64), theirs, rtol=0, atol=tolerance)


def echoed(loaded, prompt, **options):
    """Our own log-probabilities of each token but the first."""
    options = {"max_new_tokens": 0, "logprobs": 0, **options}
    return loaded.generate(prompt, echo=True, **options).logprobs.token_logprobs[1:]


def assert_decoder_matches(loaded, name, ids, new=8):
    completion = loaded.generate(ids, max_new_tokens=new, temperature=0, echo=True, logprobs=0)
    assert completion.token_ids == generate(name, ids, max_new_tokens=new)
    assert_close(completion.logprobs.token_logprobs[1:], logprobs(name, ids + completion.token_ids))
