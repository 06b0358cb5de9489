"""Fill-in-the-middle prompts."""

from dataprocessing.errors import InputError
from dataprocessing.tokenizer import Tokenizer

# Each family's markers: before the prefix, before the suffix, and before the middle.
_MARKERS = (
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek-Coder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen2.5-Coder
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder's vocabulary
)
_DEEPSEEK_BOS = "<｜begin▁of▁sentence｜>"
_ENDINGS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>", "<|endoftext|>")


def infill_frame(tokenizer: Tokenizer, suffix: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The ids that go before a prefix, those that go after it, and those beside the usual ones that end a middle."""
    for markers in _MARKERS:
        ids = [found for marker in markers if (found := tokenizer.token_id(marker)) is not None]
        if len(ids) == len(markers):
            # A tokenizer that transformers 5 has saved again no longer asks for DeepSeek's BOS.
            start = tokenizer.frame[0] or [found for found in [tokenizer.token_id(_DEEPSEEK_BOS)] if found is not None]
            endings = [found for token in _ENDINGS if (found := tokenizer.token_id(token)) is not None]
            return [*start, ids[0]], [ids[1], *suffix, ids[2]], ids + endings
    raise InputError("this model has no fill-in-the-middle markers, so it cannot take a suffix; use a code model")
