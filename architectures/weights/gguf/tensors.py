"""A GGUF file's tensors as a checkpoint on the hub has them: the same names, row order and values."""

import re
from functools import partial

import numpy as np

from architectures.weights.gguf.file import GGUFFile
from architectures.weights.gguf.modules import hub_name, mtp_name
from architectures.weights.stored import Stored

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_IN_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_PAIRS_ROWS = ("llama", "smollm3", "granite", "granitemoe", "granitehybrid")
_GAINS_LESS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
"""On the hub."""
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(.*?)(\.weight|\.bias|)")


def hub_tensors(file: GGUFFile) -> dict[str, Stored]:
    layers = "layers" if file.architecture == "gptneox" else "model.layers"
    guessing = range(file.layers, file.setting("block_count"))
    found = {}
    for name, tensor in file.tensors.items():
        parts = _NAME.fullmatch(name)
        layer, module, suffix = parts.groups() if parts else (None, name, "")
        if module in _IN_CONFIG:
            continue
        kind = tensor.tensor_type.name
        stored = Stored(
            None if kind[1:].isdigit() and kind[0] == "I" else _FLOATS.get(kind, kind.lower()),
            tuple(int(size) for size in reversed(tensor.shape)),
            partial(_regrouped, tensor.data, _row_groups(file, module)),
        )
        hub_spelling = hub_name(file.architecture, module, suffix)
        if layer and int(layer) in guessing:
            hub_spelling = mtp_name(file.architecture, guessing.index(int(layer)), module, suffix)
        elif hub_spelling and layer:
            hub_spelling = f"{layers}.{layer}.{hub_spelling}"
        found[hub_spelling or name] = _as_on_hub(file, module + suffix, stored) if stored.dtype else stored
    _split_projections(file, found)
    _join_shared_experts(found)
    return found


def _as_on_hub(file: GGUFFile, name: str, stored: Stored) -> Stored:
    """The small tensors that the converter reshapes, or works out beforehand."""
    if name == "ssm_a":
        with np.errstate(divide="ignore"):
            return Stored.of(np.log(-stored.floats().ravel()))
    if name in ("ssm_d", "ssm_norm.weight"):
        return Stored.of(stored.floats().ravel())
    if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        return Stored.of(stored.floats()[:, None])
    if name == "ffn_gate_inp_shexp.weight":
        return Stored.of(stored.floats().reshape(1, -1))
    if name.endswith("norm.weight") and file.architecture in _GAINS_LESS_ONE:
        return Stored.of(stored.floats() - 1)
    return stored


def _split_projections(file: GGUFFile, tensors: dict[str, Stored]) -> None:
    """Those that some of Qwen3.5's files have joined."""
    for name in list(tensors):
        module, _, joined = name.removesuffix(".weight").rpartition(".in_proj_")
        if module and joined in ("qkvz", "ba"):
            whole = tensors.pop(name)
            last = file.setting("ssm.inner_size" if joined == "qkvz" else "ssm.time_step_rank")
            tensors[f"{module}.in_proj_{joined[:-1]}.weight"] = whole.some(slice(-last))
            tensors[f"{module}.in_proj_{joined[-1]}.weight"] = whole.some(slice(-last, None))


def _join_shared_experts(tensors: dict[str, Stored]) -> None:
    """On the hub, Granite's gate and what it multiplies are one matrix."""
    for name in list(tensors):
        other = name.replace("shared_mlp.gate_proj", "shared_mlp.up_proj")
        if other != name and other in tensors and tensors[name].shape == tensors[other].shape:
            tensors[name.replace("gate_proj", "input_linear")] = _joined(tensors.pop(name), tensors.pop(other))


def _joined(first: Stored, second: Stored) -> Stored:
    shape = (2 * first.shape[0], *first.shape[1:])
    if first.dtype == second.dtype:
        return Stored(first.dtype, shape, lambda: np.concatenate([first.load(), second.load()]))
    return Stored("float32", shape, lambda: np.concatenate([first.floats(), second.floats()]))


def _row_groups(file: GGUFFile, module: str) -> tuple[int, int, int] | None:
    """Where GGUF's rows lie as [a, b, c, ...] and the hub's as [a, c, b, ...], these three sizes."""
    heads = file.setting("attention.head_count")
    # GGUF keeps the two rows of a rotary pair side by side; the hub, half a head apart.
    if file.architecture in _PAIRS_ROWS and module in ("attn_q", "attn_k"):
        return heads if module == "attn_q" else file.kv_heads, -1, 2
    # GGUF has all queries first; the hub has each head's query, key and value together.
    if file.architecture == "gptneox" and module == "attn_qkv":
        return 1, 3, heads
    return None


def _regrouped(rows: np.ndarray, groups: tuple[int, int, int] | None) -> np.ndarray:
    if groups is None:
        return rows
    rest = rows.shape[1:] if -1 in groups else (-1,)
    return rows.reshape(*groups, *rest).swapaxes(1, 2).reshape(rows.shape)
