"""Brings the ways in which checkpoints store experts into one.

That is `experts.gate_proj.weight`, `experts.up_proj.weight` and `experts.down_proj.weight`, each a stack of
[experts, outputs, inputs], and perhaps a `bias` for each. Nothing is read before one expert is asked for.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.stored import Stored

_SEPARATE = re.compile(r"(.*\.experts)\.([0-9]+)\.((?:gate|up|down)_proj\.weight)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias|_blocks|)")
_GRANITE = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
}
_GRANITE_NAMES = re.compile("|".join(map(re.escape, _GRANITE)))
_MXFP4_BYTES = 16
"""The codes of a block of 32 weights."""


def stack_experts(stored: Mapping[str, Stored], *, interleaved: bool) -> dict[str, Stored]:
    """With `interleaved`, a fused matrix is [inputs, outputs], and its gates alternate with what they multiply."""
    tensors = {_GRANITE_NAMES.sub(lambda old: _GRANITE[old[0]], name): each for name, each in stored.items()}
    separate: defaultdict[str, dict[int, Stored]] = defaultdict(dict)
    for name in list(tensors):
        if match := _SEPARATE.fullmatch(name):
            separate[f"{match[1]}.{match[3]}"][int(match[2])] = tensors.pop(name)
        elif match := _FUSED.fullmatch(name):
            module, role, ending = match.groups()
            whole = tensors.pop(name)
            if len(whole.shape) != {"_bias": 2, "": 3, "_blocks": 4}[ending]:
                raise CheckpointError(f"tensor {name} has shape {list(whole.shape)}, which is not that of experts")
            if ending == "_blocks":
                whole = _mxfp4(name, whole, tensors.pop(name.removesuffix("blocks") + "scales", None))
            elif interleaved and not ending:
                whole = _transposed(whole)
            kind = "bias" if ending == "_bias" else "weight"
            parts = _halves(whole, interleaved) if role == "gate_up" else {role: whole}
            tensors |= {f"{module}.{part}_proj.{kind}": each for part, each in parts.items()}
    return tensors | {name: _stacked(name, experts) for name, experts in separate.items()}


def _stacked(name: str, experts: Mapping[int, Stored]) -> Stored:
    if missing := set(range(len(experts))) - experts.keys():
        raise CheckpointError(f"{name} is missing for expert {min(missing)}")
    if len({(each.dtype, each.shape) for each in experts.values()}) > 1:
        raise CheckpointError(f"{name} differs in its shape or type from one expert to another")
    return Stored.stack(experts[0].dtype, (len(experts), *experts[0].shape), lambda index: experts[index].load())


def _mapped(whole: Stored, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]) -> Stored:
    return Stored.stack(whole.dtype, (whole.shape[0], *shape), lambda index: change(whole.item(index).load()))


def _transposed(whole: Stored) -> Stored:
    return _mapped(whole, whole.shape[:0:-1], np.transpose)


def _halves(whole: Stored, interleaved: bool) -> dict[str, Stored]:
    outputs = whole.shape[1]

    def some(rows: slice) -> Stored:
        return _mapped(whole, (len(range(outputs)[rows]), *whole.shape[2:]), lambda matrix: matrix[rows])

    if interleaved:
        return {"gate": some(slice(0, None, 2)), "up": some(slice(1, None, 2))}
    return {"gate": some(slice(outputs // 2)), "up": some(slice(outputs // 2, None))}


def _mxfp4(name: str, blocks: Stored, scales: Stored | None) -> Stored:
    """As GGUF's blocks: the scale, and then byte j has codes j and j + 16, where the hub's has 2j and 2j + 1."""
    if scales is None or blocks.shape != (*scales.shape, _MXFP4_BYTES):
        raise CheckpointError(f"tensor {name} lacks MXFP4 scales that fit it")
    experts, outputs, count = scales.shape

    def load_item(index: int) -> np.ndarray:
        pairs, exponents = blocks.item(index).load(), scales.item(index).load()
        if pairs.dtype != np.uint8 or exponents.dtype != np.uint8:
            raise CheckpointError(f"tensor {name} and its scales must be bytes")
        low, high = np.split(pairs, 2, axis=-1)
        rows = np.empty((outputs, count, 1 + _MXFP4_BYTES), np.uint8)
        rows[..., 0] = exponents
        rows[..., 1::2] = (low & 15) | (high << 4)
        rows[..., 2::2] = (low >> 4) | (high & 240)
        return rows.reshape(outputs, -1)

    return Stored.stack("mxfp4", (experts, outputs, count * 2 * _MXFP4_BYTES), load_item)
