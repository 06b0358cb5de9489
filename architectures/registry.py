"""Which family runs which `model_type`."""

from typing import Any

from architectures.config import HubConfig
from architectures.errors import CheckpointError
from architectures.families import (
    bart,
    bert,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    granite,
    llama,
    modernbert,
    nomic_bert,
    phi3,
    t5,
)
from architectures.family import Architecture

ARCHITECTURES: dict[str, Architecture[Any]] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": llama.LLAMA,
    "qwen3": llama.LLAMA,
    "smollm3": llama.LLAMA,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "phi3": phi3.PHI3,
    "gemma2": gemma.GEMMA,
    "gemma3_text": gemma.GEMMA,
    "gemma4_text": gemma4.GEMMA4,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt2": gpt2.GPT2,
    "t5": t5.T5,
    "bart": bart.BART,
    "t5-encoder": t5.T5_ENCODER,
    "bert": bert.BERT,
    "roberta": bert.BERT,
    "xlm-roberta": bert.BERT,
    "distilbert": bert.BERT,
    "mpnet": bert.BERT,
    "modernbert": modernbert.MODERNBERT,
    "nomic_bert": nomic_bert.NOMIC_BERT,
    "gemma3_text-encoder": gemma.GEMMA_ENCODER,
}
TEXT_HALVES = {"gemma3": "gemma3_text", "gemma4": "gemma4_text"}
"""The multimodal models whose text half runs alone."""
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ConditionalGeneration", "BartModel", "GPT2Model")


def generates(hub: HubConfig) -> bool:
    """Whether a decoder was saved with its output head. An embedder or a classifier has the same `model_type`."""
    classes = hub.get("architectures")
    return not classes or str(classes[0]).endswith(_GENERATING_CLASSES)


def identify(hub: HubConfig, *, pools: bool = False) -> str:
    """The registry's name for the model that a `config.json` describes. It `pools` if it has sentence modules."""
    model_type = str(hub.get("model_type"))
    name = TEXT_HALVES.get(model_type, model_type)
    classes = [str(cls) for cls in hub.get("architectures") or ()]
    if name == "t5" and classes == ["T5EncoderModel"]:
        return "t5-encoder"
    if name == "gemma3_text" and hub.get("use_bidirectional_attention"):
        name = "gemma3_text-encoder"
    known = name in ARCHITECTURES
    if known and ARCHITECTURES[name].kind != "encoder" and not generates(hub):
        embeds = pools and ARCHITECTURES[name].kind == "decoder" and classes[0].endswith("Model")
        known = embeds or classes[0] == "Qwen3ForSequenceClassification"
    if not known:
        described = f"{classes[0]} (model_type {model_type!r})" if classes else f"model_type {model_type!r}"
        raise CheckpointError(f"architecture {described} is not supported; these are: {', '.join(ARCHITECTURES)}")
    if hub.get("quantization_config"):
        raise CheckpointError(
            "checkpoints with a quantization_config are not supported; use the unquantized model or a GGUF file"
        )
    return name
