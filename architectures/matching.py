"""Matches a checkpoint's tensors to a family's weights: which are tied, and which are left over."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.family import Architecture
from architectures.weights.stacks import stack_experts
from architectures.weights.stored import Stored

# Older releases of transformers saved constants among the weights. BERT's pooler serves only its heads,
# Qwen's `mtp` layers are a draft of their own, and an assistant's clusters only choose which logits to compute.
WITHOUT_EFFECT = re.compile(
    r"(position_ids|token_type_ids|inv_freq|\.(attn|attention)\.bias|\.masked_bias|coder\.version)$"
    r"|(^|\.)pooler\.|EncDecAttention\.relative_attention_bias|^(model\.)?mtp\.|^masked_emb"
)
_ADAPTER = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|base_layer|ia3_l)\b")


@dataclass(frozen=True)
class Match:
    config: ModelConfig
    tensors: dict[str, Stored]
    """Under the names that the family's `weights` uses."""
    unused: list[str]
    """As the checkpoint spells them."""


def match_tensors(architecture: Architecture[Any], config: ModelConfig, stored: Mapping[str, Stored]) -> Match:
    """As in transformers, a tied tensor that is missing shares the others' values, and one that differs is untied."""
    if adapted := next(filter(_ADAPTER.search, stored), None):
        raise CheckpointError(
            f"the tensor {adapted} belongs to a peft adapter; save that apart with peft's save_pretrained(), "
            "or merge it with merge_and_unload()"
        )
    stored = stack_experts(stored, interleaved=architecture.interleaves_experts)
    spellings = architecture.names(stored)
    apart = _sources(architecture, config) - set(architecture.ties[:1])
    tied = [name for name in architecture.ties if name in spellings and name not in apart]
    if tied:
        shared = spellings.setdefault(architecture.ties[0], spellings[tied[0]])
        copies = [name for name in tied if spellings[name] != shared]
        if differing := tuple(name for name in copies if not stored[spellings[name]].equals(stored[shared])):
            config = architecture.untie(config, differing)
    used = {spellings.get(name) for name in (*_sources(architecture, config), *tied, *architecture.spare(config))}
    unused = [name for name in stored if name not in used and not WITHOUT_EFFECT.search(name)]
    return Match(config, {name: stored[spelling] for name, spelling in spellings.items()}, sorted(unused))


def has_tensors(architecture: Architecture[Any], config: ModelConfig, stored: Mapping[str, Stored]) -> bool:
    """Whether all that the config calls for are there, in their shapes."""
    stored = stack_experts(stored, interleaved=architecture.interleaves_experts)
    found = {name: stored[spelling].shape for name, spelling in architecture.names(stored).items()}
    return all(spec.sources.items() <= found.items() for spec in architecture.weights(config).values())


def _sources(architecture: Architecture[Any], config: ModelConfig) -> set[str]:
    return {name for spec in architecture.weights(config).values() for name in spec.sources}


def name_some(names: Iterable[str]) -> str:
    first, *others = names
    listed = ", ".join([first, *others[:2]])
    return f"{listed} and {len(others) - 2} more" if len(others) > 2 else listed
