"""Brings the journals of release 0.1 up to today's format.

Format 1 named a run by hashing the `repr` of its options and its manifest, so their fields are listed here as they
were. It had two forms: an early one, and a later one with adapters, templates and `classify`.
"""

import codecs
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.journal import Journal
from pipelines.options import ClassifyOptions, EmbeddingOptions, GenerationOptions

if TYPE_CHECKING:
    from pipelines.runtime.generator import HostedGenerator

_SAMPLING = """max_new_tokens min_new_tokens ignore_eos stop temperature top_k top_p min_p seed repetition_penalty
    presence_penalty frequency_penalty logit_bias no_repeat_ngram_size num_beams length_penalty early_stopping
    decoder_start_token_id forced_bos_token_id forced_eos_token_id echo logprobs json_schema"""
_POOLING = "pooling steps pool_prompt prompts default_prompt"
_CONTENTS = "fingerprint special_tokens chat_template token_limit generation embedding"
_EARLY = {
    "GenerationOptions": f"{_SAMPLING} raw system suffix truncate",
    "Contents": _CONTENTS,
    "Embedding": _POOLING,
    "Step": "kind inputs outputs bias activation",
}
_LATER = _EARLY | {
    "GenerationOptions": f"""{_SAMPLING} choice raw system tools tool_choice parallel_tool_calls reasoning_effort
        chat_template_kwargs continue_final_message add_generation_prompt skip_special_tokens suffix truncate""",
    "EmbeddingOptions": "pooling normalize prompt_name dimensions truncate",
    "ClassifyOptions": "truncate",
    "Contents": f"{_CONTENTS} tokenizing tool_template response_template notices",
    "Embedding": f"{_POOLING} dimensions scores score_activation score_tokens messages opens_reply generates",
    "Tokenizing": "truncation_side split_special_tokens segment_ids",
}


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def upgrade_journal(
    journal: Journal,
    run: str,
    identity: Identity,
    reading: Mapping[str, Any],
    texts: Sequence[str],
    content: bytes,
    items: Iterator[Any],
) -> None:
    """If it is this run's in format 1, keeps its rows up to the first that today's release would not write."""
    if not journal.header.startswith(b'{"journal": 1,'):
        return
    names = _run_names(identity, reading, texts, content)
    if any(journal.header == b'{"journal": 1, "run": "%s"}\n' % name.encode() for name in names):
        holds = _holds(identity)
        kept = itertools.takewhile(lambda row: holds(next(items), row[1]), journal.records())
        journal.restart(run, sum(size for size, _ in kept))  # The header has the same length in both formats.


def _holds(identity: Identity) -> Callable[[Any, dict], bool]:
    """Release 0.1 wrote half of a schema's answer as a result, and cut a long text without saying so."""
    options = identity.options
    make: Callable[[Any], Any] | None = None
    if isinstance(options, EmbeddingOptions):
        make, _ = identity.hosted.pooling_builder.for_embedding(options)
    elif isinstance(options, ClassifyOptions):
        make, _ = identity.hosted.pooling_builder.for_classifying(options)

    def holds(item: Any, record: dict) -> bool:
        if isinstance(options, GenerationOptions) and options.answer_form and not options.choices:
            return record.get("finish_reason") != "length"
        if make and "error" not in record:
            request = make(item)
            return len(request.windows) == 1 and not request.truncated
        return True

    return holds


def _run_names(identity: Identity, reading: Mapping[str, Any], texts: Sequence[str], content: bytes) -> Iterator[str]:
    """Each name that this run may have had."""
    readings = [dict(reading)]
    if reading["encoding"] and codecs.lookup(reading["encoding"]).name in ("cp1252", "utf-16-le", "utf-16-be"):
        readings.append({**reading, "encoding": None})  # It guessed these.
    for each in readings:
        forms = [(run, each) for run in _later(identity)]
        if each["template"] is None:
            early_reading = {name: each[name] for name in ("input_format", "column", "encoding")}
            forms += [(run, early_reading) for run in _early(identity)]
        for run, read in forms:
            yield hashlib.sha256(ascii((run, read, texts)).encode() + content).hexdigest()


def _early(identity: Identity) -> Iterator[tuple[Any, ...]]:
    model, options = identity.hosted.model, identity.options
    has_own_template = model.options.chosen().keys() & {"chat_template", "chat_template_kwargs"}
    if model.adapter or has_own_template or _cache_type(identity) != "float32":
        return
    if identity.command == "embed":
        given = {name: getattr(options, name) for name in ("dimensions", "normalize", "pooling", "prompt_name")}
        manifest, refuses = model.bundle.weights.manifest, vars(options)["truncate"] is False
        contents = _as_it_was(manifest.contents, _EARLY)
        yield "embed", contents, manifest.encoding, model.max_length, refuses, [*given.items()]
    elif identity.command != "classify":
        rest = [_as_it_was(options, _EARLY)] if options else identity.flags.values()
        for fingerprint in _fingerprints(identity):
            yield identity.command, fingerprint, model.max_length, *rest


def _later(identity: Identity) -> Iterator[tuple[Any, ...]]:
    model, options = identity.hosted.model, _as_it_was(identity.options, _LATER)
    if identity.command in ("embed", "classify"):
        manifest, adapter = model.bundle.weights.manifest, model.adapter and model.adapter.key
        contents = _as_it_was(manifest.contents, _LATER)
        task = (options, *identity.flags.values()) if identity.flags else options
        yield identity.command, contents, manifest.encoding, adapter, model.max_length, task
        return
    suffix = f":{model.adapter.key.hex()}" if model.adapter else ""
    template = model.template_with(model.adapter), model.options.chat_template_kwargs
    rest = (options, template) if options else identity.flags.values()
    for fingerprint in _fingerprints(identity):
        yield identity.command, (fingerprint + suffix, _cache_type(identity)), model.max_length, *rest


def _cache_type(identity: Identity) -> str:
    return identity.hosted.model.options.chosen().get("kv_cache_dtype", "float32")


def _fingerprints(identity: Identity) -> list[str]:
    weights = cast("HostedGenerator", identity.hosted).weights
    return [weights.fingerprint, *weights.former_fingerprints]


def _as_it_was(value: Any, fields: Mapping[str, str]) -> Any:
    """With the `repr` that it had then; or one that matches nothing, if it uses an option that came later."""
    kind = type(value).__name__
    if isinstance(value, list):
        return [_as_it_was(each, fields) for each in value]
    if kind not in fields:
        return value
    shown = {name: _as_it_was(getattr(value, name), fields) for name in fields[kind].split()}
    if kind.endswith("Options"):
        shown |= value.chosen()
        if shown["truncate"] is None:
            shown["truncate"] = True
    return _Verbatim(f"{kind}({', '.join(f'{name}={each!r}' for name, each in shown.items())})")
