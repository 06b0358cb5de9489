"""Which family runs which `model_type`."""

from typing import Any

from architectures.config import HubConfig
from architectures.errors import CheckpointError
from architectures.families.decoders import (
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    phi3,
    qwen3_5,
    qwen3_moe,
)
from architectures.families.drafts import gemma4_assistant, qwen3_5_mtp
from architectures.families.encoder_decoders import bart, t5
from architectures.families.encoders import bert, modernbert, nomic_bert
from architectures.family import Architecture

ARCHITECTURES: dict[str, Architecture[Any]] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": llama.LLAMA,
    "qwen3": llama.LLAMA,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5,
    "smollm3": llama.LLAMA,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "gpt_oss": gpt_oss.GPT_OSS,
    "lfm2": lfm2.LFM2,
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
    "qwen3_5_mtp": qwen3_5_mtp.QWEN3_5_MTP,
    "gemma4_assistant": gemma4_assistant.GEMMA4_ASSISTANT,
}
TEXT_HALVES = {name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")}
"""The multimodal models whose text half runs alone."""
EMBEDDERS_IN_INT16 = ("bert", "mpnet")
"""The families whose unit vectors have stayed within 1e-4 in int16, on every real model that was tried."""
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ConditionalGeneration", "BartModel", "GPT2Model")


def is_built_in_draft(family: str) -> bool:
    return family in ARCHITECTURES and bool(ARCHITECTURES[family].guesses_for)


def has_built_in_drafts(family: str) -> bool:
    """Whether some models of this family have one."""
    return any(family in each.guesses_for for each in ARCHITECTURES.values())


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
    if name not in ARCHITECTURES:
        described = f"{classes[0]} (model_type {model_type!r})" if classes else f"model_type {model_type!r}"
        raise CheckpointError(f"architecture {described} is not supported; these are: {', '.join(ARCHITECTURES)}")
    kind = ARCHITECTURES[name].kind
    if kind != "encoder" and not generates(hub):
        embeds = pools and kind == "decoder" and classes[0].endswith("Model")
        if not embeds and classes[0] != "Qwen3ForSequenceClassification":
            uses = (
                "to generate text, or with sentence-transformers modules" if kind == "decoder" else "to generate text"
            )
            raise CheckpointError(f"{classes[0]} is not supported; a {model_type} runs only if it was saved {uses}")
    quantization = hub.get("quantization_config")
    is_mxfp4 = name == "gpt_oss" and isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    if quantization and not is_mxfp4:
        raise CheckpointError(
            "checkpoints with a quantization_config are not supported; use the unquantized model or a GGUF file"
        )
    return name
