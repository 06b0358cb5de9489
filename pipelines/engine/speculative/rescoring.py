"""A copy's output head is cheap but coarse. It finds the best tokens, and the model's own head gives their logits."""

import numpy as np

from architectures.weights.int16 import from_int16
from architectures.weights.layouts import some_rows
from architectures.weights.types import WEIGHT_TYPES
from pipelines.models.base import PipelineModel
from pipelines.models.logprobs import HeadOutputs

_RESCORED = 6


def rescore(head: HeadOutputs, hidden: np.ndarray, model: PipelineModel) -> HeadOutputs:
    """Changes the logits in place. A head that is coarse itself, or has a bias, is left to the copy."""
    tensors, config = model.bundle.plan.tensors, model.config
    name = "head" if "head" in tensors else "embeddings"
    info = tensors[name]
    if (WEIGHT_TYPES[info.dtype].quantized and info.dtype != "int16") or "head.bias" in tensors:
        return head
    ids = head.top_ids[:, :_RESCORED]
    weights = _floats(some_rows(model.graphs.weights[name], info, ids), info.dtype)  # [rows, ids, hidden]
    logits = np.einsum("rih,rh->ri", weights[..., : info.shape[1]], hidden)
    logits = config.logit_cap * np.tanh(logits / config.logit_cap) if config.logit_cap else logits * config.logit_scale
    rows, order = np.arange(len(ids))[:, None], np.argsort(-logits)
    head.logits[rows, ids] = logits
    return HeadOutputs(head.logits, head.normalizers, ids[rows, order], logits[rows, order])


def _floats(rows: np.ndarray, dtype: str) -> np.ndarray:
    """Without the packing code, which is slow to import."""
    if dtype == "int16":
        return from_int16(rows)
    if dtype == "bfloat16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.view(dtype).astype(np.float32)
