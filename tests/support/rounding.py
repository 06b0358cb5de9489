"""transformers with the roundings of a quantized model."""

import gguf
import numpy as np
import torch

import pipelines
from tests.support import reference
from tests.support.blocks import rounded_to_int8
from tests.support.checkpoints import random_ids
from tests.support.reference import echoed

IDS = random_ids(200)
EXACT_ATTENTION = {"kv_cache_dtype": "float32"}
"""Any error there makes some activation round the other way."""
_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def assert_close_with_rounded_inputs(loaded, folder, span_of=lambda name: 32, slack=1):
    """With each product's input rounded to int8 as the kernels round it. The folder has the rounded weights."""
    theirs = reference.model.__wrapped__(folder)
    for name, module in theirs.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: _rounded_input(x[0], span_of(name)))
    _assert_rounds_alike(loaded, folder, theirs, slack)


def assert_close_in_q8_0(folder):
    """With the weights rounded too: those of experts, but not of their routers."""
    theirs = reference.model.__wrapped__(folder)
    routers = [each for name, each in theirs.named_parameters() if "router" in name or name.endswith(".gate.weight")]

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.embedding:
                args = args[0], _rounded_weight(args[1]), *args[2:]
            elif function is torch.nn.functional.linear and not any(args[1] is each for each in routers):
                args = _rounded_input(args[0]), _rounded_weight(args[1]), *args[2:]
            return function(*args, **kwargs or {})

    def rounded(ids):
        with Rounding():
            return theirs(ids)

    _assert_rounds_alike(pipelines.load(folder, quantization_encoding="q8_0", **EXACT_ATTENTION), folder, rounded)


def _rounded_input(x, span=32):
    return torch.tensor(rounded_to_int8(x.flatten(0, -2).numpy(), span)).reshape(x.shape) if x.numel() else x


def _rounded_weight(weight):
    padded = np.pad(weight.detach().numpy(), ((0, 0), (0, -weight.shape[1] % 32)))
    return torch.tensor(gguf.dequantize(gguf.quantize(padded, _Q8_0), _Q8_0)[:, : weight.shape[1]])


def _assert_rounds_alike(loaded, folder, theirs, slack=1):
    def expected(ids):
        return reference.picked(theirs(torch.tensor([ids])).logits[0, :-1], ids[1:])

    # An activation that falls between two steps may round either way, even in transformers on two processors.
    # That moves every later score of its prompt, so only short prompts can be held to the last digits.
    prompts = [IDS[start : start + 5] for start in range(0, len(IDS), 5)]
    short = np.abs([echoed(loaded, ids) - expected(ids) for ids in prompts])
    long = IDS[: loaded.max_length - 1]
    found = echoed(loaded, long)
    errors = np.abs(found - expected(long))
    rounding = np.abs(found - reference.logprobs(folder, long))
    assert np.quantile(short, 0.85) < 1e-4

    # A long prompt's scores still move less than they do by rounding itself.
    assert errors.mean() < slack * rounding.mean() / 4
    assert errors.max() < slack * rounding.max() / 2
