"""Opens a GGUF file: its settings, and its tensors as it names them."""

from pathlib import Path
from typing import Any

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.gguf.parts import open_parts

FAMILIES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitehybrid": "granitemoehybrid",
    "gpt-oss": "gpt_oss",
    "lfm2": "lfm2",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4-assistant": "gemma4_assistant",
    "gptneox": "gpt_neox",
}
"""Each architecture's `model_type`."""
_WITH_EXPERTS = ("qwen3moe", "qwen35moe", "granitemoe", "granitehybrid", "gpt-oss", "gemma4")
# The tensors' shapes say the same as these, or they describe only the training, or layers that the model lacks.
_WITHOUT_EFFECT = ("vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout", "ssm.")


def shortest(value: Any) -> Any:
    """The shortest decimal of a stored float32, which is the number that the hub's files have."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


class GGUFFile:
    def __init__(self, path: Path) -> None:
        """`path` may be any part of a split file."""
        parts = open_parts(path)
        self.path, self._reader = parts[0].path, parts[0].reader
        self.tensors = {tensor.name: tensor for part in parts for tensor in part.reader.tensors}
        self._asked: set[str] = set()
        self.architecture = self.get("general.architecture")
        if self.get("general.type") == "adapter":
            raise CheckpointError(
                f"{path} is a LoRA adapter; give --adapter what peft saved, or merge it with llama-export-lora"
            )
        if self.architecture not in FAMILIES:
            raise CheckpointError(
                f"GGUF architecture {self.architecture!r} is not supported; these are: {', '.join(FAMILIES)}"
            )
        if self.setting("expert_count", 0) and self.architecture not in _WITH_EXPERTS:
            raise CheckpointError(f"{path} holds a mixture of experts, which is not supported in a {self.architecture}")

    @property
    def layers(self) -> int:
        """Without those at the end that only guess ahead, unless there are no others."""
        count = int(self.setting("block_count"))
        return count - int(self.setting("nextn_predict_layers", 0)) or count

    @property
    def kv_heads(self) -> int:
        """A hybrid may give 0 for its recurrent layers."""
        counts = set(self.each_layer("attention.head_count_kv") or ()) - {0}
        if len(counts) == 1:
            return int(counts.pop())
        heads = self.setting("attention.head_count")
        return int(self.setting("attention.head_count_kv", heads) or heads)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def decimal(self, key: str) -> Any:
        return shortest(self.get(key))

    def unread(self) -> list[str]:
        """The settings of the model and of its sampling that are turned on, and that nothing has asked for."""
        inert = tuple(f"{self.architecture}.{key}" for key in _WITHOUT_EFFECT)
        keys = [key for key in self._reader.fields if key.startswith((f"{self.architecture}.", "general.sampling."))]
        unasked = [key for key in keys if key not in self._asked and not key.startswith(inert)]
        return [key for key in unasked if self._reader.fields[key].contents()]

    def setting(self, key: str, default: Any = None) -> Any:
        """One of the architecture's, which all layers have alike. Without a default, it must be there."""
        value = self.get(f"{self.architecture}.{key}")
        if isinstance(value, list):
            if len(set(value)) != 1:
                raise CheckpointError(
                    f"{self.path} sets {self.architecture}.{key} for each layer, which is not supported"
                )
            return value[0]
        if value is None and default is None:
            raise CheckpointError(f"{self.path} lacks the setting {self.architecture}.{key}")
        return default if value is None else value

    def each_layer(self, key: str) -> list[Any] | None:
        """One of the architecture's settings, if the file gives it layer by layer."""
        values = self.get(f"{self.architecture}.{key}")
        if not isinstance(values, list):
            return None
        if len(values) != self.setting("block_count"):
            raise CheckpointError(f"{self.path} gives {self.architecture}.{key} for {len(values)} layers, not for all")
        return values

    def numbers(self, tensor: str) -> list[float]:
        """A small tensor that stands for a setting; none if the file lacks it."""
        return self.tensors[tensor].data.tolist() if tensor in self.tensors else []
