"""A GGUF file only names how its text is split before merging. This is what the names stand for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it have left."""
    whole_words: bool = False
    """A piece that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """For a file that does not say."""
    composes: bool = False
    """Text is first brought into Unicode's form NFC."""


def _words(digits: str, marks: str = "") -> str:
    """The pattern of Llama 3 and Qwen. They differ in how many digits go together, and in what belongs to a word."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{marks}]+|{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _words_by_case(digits: str, ending: str = "") -> str:
    """The pattern of Mistral and GPT-4o, in which a capital letter starts a word."""
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# DeepSeek LLM's letters: those that have a case, within these ranges.
_CASED_RANGES = (
    "A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\uff5a"
    "\U00010400-\U000104fb\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_CASED_WORDS = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[{_CASED_RANGES}]]+"
_ASCII_AND_WIDE = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

_GPT2 = PreTokenizer((_GPT2_WORDS,))
_STARCODER = PreTokenizer((r"\p{N}", _GPT2_WORDS))
_THREE_DIGITS = PreTokenizer((_words(r"\p{N}{1,3}"),))
_ONE_DIGIT = PreTokenizer((_words(r"\p{N}"),))
_NAMES = {
    _GPT2: (
        "gpt-2 mpt olmo jais trillion granite-docling phi-2 gigachat a.x-4.0 mellum modern-bert exaone4 roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"
    ),
    _STARCODER: "starcoder smollm refact command-r codeshell exaone minerva-7b mellum2",
    _THREE_DIGITS: "dbrx smaug-bpe chatglm-bpe",
    replace(_THREE_DIGITS, whole_words=True): "glm4 glm5",
    replace(_THREE_DIGITS, whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano"
    ),
    _ONE_DIGIT: "stablelm2 hunyuan solar-open grok-2 kormo f2llmv2 domyn-edge megrez",
    replace(_ONE_DIGIT, composes=True): "qwen2 deepseek-r1-qwen",
    PreTokenizer((_words(r"\p{N}", marks=r"\p{M}"),)): "qwen35",
    PreTokenizer((_words_by_case(r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),)): "gpt-4o",
    PreTokenizer((_words_by_case(r"\p{N}"),), whole_words=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")): "falcon",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")): "deepseek-coder",
    PreTokenizer((r"[\r\n]", _CASED_WORDS, _ASCII_AND_WIDE, r"\s+\z", _ASIAN, r"\p{N}+")): "deepseek-llm",
}
PRE_TOKENIZERS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}
BY_LINES = ("gemma4", "granite-embed-multi-311m")
"""Under these names, tokens are spelled as SentencePiece's are, and text is cut only at line breaks."""
