"""Makes a draft of the kind that its bundle is."""

from dataclasses import replace

from pipelines.bundle.drafts import is_copy
from pipelines.bundle.resolve import Bundle
from pipelines.engine.speculative.draft import Draft
from pipelines.engine.speculative.own_cache import MtpDraft, SeparateDraft
from pipelines.engine.speculative.shared_cache import AssistantDraft, QuantizedDraft
from pipelines.models.cpu import CpuGraphs
from pipelines.models.decoder import DecoderModel
from pipelines.options import LoadOptions


def load_draft(model: DecoderModel, bundle: Bundle) -> Draft:
    plan, weights = bundle.plan, model.graphs.weights
    if is_copy(bundle, model.bundle) or plan.body.attends_to_model:
        graphs = CpuGraphs(bundle, model.allowance.threads, long_context=model.long_context, model=weights)
        return (AssistantDraft if plan.body.attends_to_model else QuantizedDraft)(model, bundle, graphs)
    options = LoadOptions(
        max_length=min(model.max_length, plan.config.max_positions),
        max_batch_size=model.max_batch_size,
        kv_cache_dtype=model.options.kv_cache_dtype,
        prefix_cache=model.options.prefix_cache,
    )
    allowance = replace(model.allowance, memory=model.spare_memory - model.cache_bytes)
    own = DecoderModel(bundle, options, allowance, model.tokenizer)
    own.load_model(weights)
    return (MtpDraft if plan.architecture.guesses_for else SeparateDraft)(model, own)
