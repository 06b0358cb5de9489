"""Rebuilds a tokenizer from the vocabulary in a GGUF file, and reads its generation settings."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from architectures.errors import CheckpointError
from architectures.weights.gguf_file import GGUFFile
from pipelines.bundle.vocabulary import Vocabulary, start_with

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_MODERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A file only names how text is split before merging. These are the patterns behind the names, in order.
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "starcoder": [r"\p{N}", _GPT2],
    "llama-bpe": [_MODERN % r"\p{N}{1,3}"],
    "qwen2": [_MODERN % r"\p{N}"],
    "deepseek-r1-qwen": [_MODERN % r"\p{N}"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"],
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|EOT|>")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _field(file: GGUFFile, key: str, default: Any = None) -> Any:
    value = file.get(f"tokenizer.ggml.{key}", default)
    if value is None:
        raise CheckpointError(f"{file.path} lacks tokenizer.ggml.{key}")
    return value


def read_gguf_vocabulary(file: GGUFFile) -> tuple[Vocabulary, dict[str, Any]]:
    """The vocabulary, and the generation settings that go with it."""
    tokens, kind = _field(file, "tokens"), _field(file, "model")
    ids = {role: _field(file, f"{key}_token_id", -1) for role, key in _ROLES.items()}
    special = {role: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)}
    if kind not in ("gpt2", "llama"):
        raise CheckpointError(f"GGUF tokenizer {kind!r} is not supported; these are: gpt2, llama")
    unknown = special.get("unk_token")
    tokenizer = _byte_level(file, tokens) if kind == "gpt2" else _sentencepiece(file, tokens, unknown)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=sort != TokenType.USER_DEFINED, normalized=False)
            for token, sort in zip(tokens, _field(file, "token_type", []), strict=False)
            if sort in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    adds_bos = _field(file, "add_bos_token", kind == "llama" or _field(file, "pre", "") == "llama-bpe")
    if adds_bos and "bos_token" in special:
        start_with(tokenizer, special["bos_token"])
    notices: tuple[str, ...] = ()
    if _field(file, "add_eos_token", False):
        notices = ("sets tokenizer.ggml.add_eos_token, which is ignored: it would end a prompt before its answer",)
    named_ends = [_field(file, f"{key}_token_id", -1) for key in ("eos", "eot", "eom")]
    ends = {end for end in (*named_ends, *map(tokenizer.token_to_id, _TURN_ENDS)) if end is not None and end >= 0}
    vocabulary = Vocabulary(tokenizer, special, file.get("tokenizer.chat_template"), notices=notices)
    return vocabulary, {"eos_token_id": sorted(ends), **_sampling(file)}


def _sampling(file: GGUFFile) -> dict[str, Any]:
    """A file has no `do_sample`, so any setting of the sampler asks for sampling."""
    found = {name: file.decimal(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # llama.cpp turns a setting off with 0 or anything below it.
    settings = {name: max(value, 0) for name, value in found.items() if value is not None}
    if settings:
        settings["do_sample"] = True
    if penalty := file.decimal("general.sampling.penalty_repeat"):
        settings["repetition_penalty"] = penalty
    return settings


def _byte_level(file: GGUFFile, tokens: list[str]) -> Tokenizer:
    name = _field(file, "pre", "" if file.family == "llama" else "qwen2")
    if not name:
        raise CheckpointError(
            f"{file.path} does not say how text is split (tokenizer.ggml.pre); use a newer conversion"
        )
    if name not in _SPLITS:
        raise CheckpointError(f"GGUF pre-tokenizer {name!r} is not supported; these are: {', '.join(_SPLITS)}")
    merges = [tuple(merge.split(" ", 1)) for merge in _field(file, "merges")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name == "llama-bpe"))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    if "qwen" in name:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GGUFFile, tokens: list[str], unknown: str | None) -> Tokenizer:
    """SentencePiece merges the pair that makes the best-scored token, so the scores order the merges."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    scores = _field(file, "scores")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = _field(file, "add_space_prefix", True)
    # The space goes before every run of text, even one that starts with a space or follows a special token.
    prefix = [normalizers.Prepend("▁")] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(spaced))]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
