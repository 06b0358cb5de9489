"""The heads that turn one text's token states into its vector or its score.

Each text is reduced alone, and without BLAS, so that its bits depend neither on the batch nor on threads.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from architectures.config import ModelConfig
from architectures.weights.specs import HOST_PREFIX
from pipelines.checkpoints.contents import Step

Weights = Mapping[str, np.ndarray]

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
    "silu": lambda x: x * _ACTIVATIONS["sigmoid"](x),
    "gelu": lambda x: x / 2 * (1 + np.array([math.erf(each) for each in (x / 2**0.5).tolist()], np.float32)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def pool(states: np.ndarray, modes: Sequence[str], skip: int = 0) -> np.ndarray:
    """Joins one vector for each mode. The first `skip` tokens, a prompt's, are left out."""
    kept = states[skip:]
    reducers: dict[str, Callable[[], np.ndarray]] = {
        "cls": lambda: kept[0],
        "last": lambda: kept[-1],
        "max": lambda: kept.max(axis=0),
        "mean": lambda: kept.sum(axis=0) / len(kept),
        "mean_sqrt": lambda: kept.sum(axis=0) / len(kept) ** 0.5,
        "weighted_mean": lambda: np.average(kept, axis=0, weights=np.arange(skip, len(states)) + 1),
    }
    return np.concatenate([reducers[mode]() for mode in modes], dtype=np.float32)


def states_needed(modes: Sequence[str], skip: int = 0) -> int | None:
    """How many of the first states `pool` reads; None for all."""
    return skip + 1 if set(modes) == {"cls"} else None


def normalized(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.square(vector).sum()) ** 0.5, 1e-12)


def _dense(vector: np.ndarray, weights: Weights, module: str, activation: str) -> np.ndarray:
    name = HOST_PREFIX + module
    result = np.einsum("oi,i->o", weights[name].view(np.float32), vector)
    if f"{name}.bias" in weights:
        result += weights[f"{name}.bias"].view(np.float32)[0]
    return _ACTIVATIONS[activation](result)


def apply_steps(vector: np.ndarray, steps: Sequence[Step], weights: Weights) -> np.ndarray:
    for number, step in enumerate(steps):
        if step.kind == "dense":
            vector = _dense(vector, weights, f"step.{number}.linear", step.activation)
        else:
            vector = normalized(vector)
    return vector


def head_logits(states: np.ndarray, config: ModelConfig, weights: Weights) -> np.ndarray:
    """One for each label of a classification head."""
    head = config.score_head
    assert head is not None
    vector = pool(states, [head.pooling])
    if head.activation:
        vector = _dense(vector, weights, "pooler.dense", head.activation)
    if head.normalizes:
        gains, shifts = weights[f"{HOST_PREFIX}pooler.norm"].view(np.float32)
        vector = (vector - vector.mean()) / np.sqrt(vector.var() + config.norm_eps) * gains + shifts
    return _dense(vector, weights, "classifier", "identity")


def activated(logits: np.ndarray, activation: str) -> np.ndarray:
    return _ACTIVATIONS[activation](logits)
