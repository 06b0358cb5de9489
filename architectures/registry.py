"""Which family runs which `model_type`."""

from typing import Any

from architectures.config import HubConfig
from architectures.errors import CheckpointError
from architectures.families import bart, bert, gpt2, llama, t5
from architectures.family import Architecture

ARCHITECTURES: dict[str, Architecture[Any]] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": llama.LLAMA,
    "qwen3": llama.LLAMA,
    "gpt2": gpt2.GPT2,
    "t5": t5.T5,
    "bart": bart.BART,
    "t5-encoder": t5.T5_ENCODER,
    "bert": bert.BERT,
    "roberta": bert.BERT,
    "xlm-roberta": bert.BERT,
    "distilbert": bert.BERT,
    "mpnet": bert.BERT,
}
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ConditionalGeneration")


def identify(hub: HubConfig) -> str:
    """The registry's name for the model that a `config.json` describes."""
    name = str(hub.get("model_type"))
    classes = [str(cls) for cls in hub.get("architectures") or ()]
    if name == "t5" and classes == ["T5EncoderModel"]:
        return "t5-encoder"
    known = name in ARCHITECTURES
    if known and classes and ARCHITECTURES[name].kind != "encoder":
        # A classifier on a decoder has the same model_type, but no output head.
        known = classes[0].endswith(_GENERATING_CLASSES) or classes[0] in ("BartModel", "GPT2Model")
    if not known:
        described = f"{classes[0]} (model_type {name!r})" if classes else f"model_type {name!r}"
        raise CheckpointError(f"architecture {described} is not supported; these are: {', '.join(ARCHITECTURES)}")
    if hub.get("quantization_config"):
        raise CheckpointError(
            "checkpoints with a quantization_config are not supported; use the unquantized model or a GGUF file"
        )
    return name
