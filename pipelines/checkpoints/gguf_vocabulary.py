"""Rebuilds a tokenizer from the vocabulary in a GGUF file, and reads its generation settings."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from architectures.errors import CheckpointError
from architectures.weights.gguf.file import GGUFFile
from pipelines.checkpoints.gguf_pretokenizers import BY_LINES, PRE_TOKENIZERS, PreTokenizer
from pipelines.checkpoints.vocabulary import Vocabulary, start_with

_KINDS = ("gpt2", "llama", "gemma4")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|EOT|>")
_OWN_TURN_ENDS = {
    "gemma2": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "phi3": "<|end|>",
    "gpt-oss": "<|call|>",
}
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
"""Phi-3's other special tokens swallow the white space after them, which its file does not record."""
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
    if kind not in _KINDS:
        raise CheckpointError(f"GGUF tokenizer {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if kind == "gpt2" and _field(file, "pre", "") not in BY_LINES:
        splitting = _pre_tokenizer(file)
        tokenizer, usually_bos = _byte_level(file, tokens, splitting), splitting.adds_bos
    else:
        build = _sentencepiece if kind == "llama" else _merged_pieces
        tokenizer, usually_bos = build(file, tokens, special.get("unk_token")), True
    strips = file.architecture == "phi3" and kind == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=sort != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in _KEEP_SPACES,
            )
            for token, sort in zip(tokens, _field(file, "token_type", []), strict=False)
            if sort in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    if _field(file, "add_bos_token", usually_bos) and "bos_token" in special:
        start_with(tokenizer, special["bos_token"])
    notices: tuple[str, ...] = ()
    if _field(file, "add_eos_token", False):
        notices = ("sets tokenizer.ggml.add_eos_token, which is ignored: it would end a prompt before its answer",)
    named_ends = [_field(file, f"{key}_token_id", -1) for key in ("eos", "eot", "eom")]
    usual_ends = (*_TURN_ENDS, _OWN_TURN_ENDS.get(file.architecture, _TURN_ENDS[0]))
    ends = {end for end in (*named_ends, *map(tokenizer.token_to_id, usual_ends)) if end is not None and end >= 0}
    template, tool_template = file.get("tokenizer.chat_template"), file.get("tokenizer.chat_template.tool_use")
    vocabulary = Vocabulary(tokenizer, special, template, notices=notices, tool_template=tool_template)
    generation = {"eos_token_id": sorted(ends), **_sampling(file)}
    if suppressed := _field(file, "suppress_tokens", []):
        generation["suppress_tokens"] = suppressed
    return vocabulary, generation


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


def _pre_tokenizer(file: GGUFFile) -> PreTokenizer:
    name = _field(file, "pre", "" if file.architecture == "llama" else "qwen2")
    if not name:
        raise CheckpointError(
            f"{file.path} does not say how text is split (tokenizer.ggml.pre); use a newer conversion"
        )
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted([*PRE_TOKENIZERS, *BY_LINES]))
        raise CheckpointError(f"GGUF pre-tokenizer {name!r} is not supported; these are: {known}")
    return PRE_TOKENIZERS[name]


def _merges(file: GGUFFile) -> list[Any]:
    return [tuple(merge.split(" ", 1)) for merge in _field(file, "merges")]


def _byte_level(file: GGUFFile, tokens: list[str], splitting: PreTokenizer) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(file), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    if splitting.composes:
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
    _mark_spaces(tokenizer, spaced=_field(file, "add_space_prefix", True))
    return tokenizer


def _merged_pieces(file: GGUFFile, tokens: list[str], unknown: str | None) -> Tokenizer:
    """SentencePiece's tokens with a list of merges, which never join a line to a line break."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(file), unk_token=unknown, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    _mark_spaces(tokenizer, spaced=_field(file, "add_space_prefix", False))
    return tokenizer


def _mark_spaces(tokenizer: Tokenizer, *, spaced: bool) -> None:
    # The space goes before every run of text, even one that starts with a space or follows a special token.
    prefix = [normalizers.Prepend("▁")] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(spaced))]
    tokenizer.decoder = decoders.Sequence(steps)
