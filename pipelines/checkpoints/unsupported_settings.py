"""Which of a checkpoint's settings are followed. One that would change a result, and is not, stops the model."""

import re
from collections.abc import Collection
from typing import Any

from pipelines.checkpoints.contents import Contents
from pipelines.errors import OptionError

_OF_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
UNSUPPORTED = (
    *_OF_SAMPLING,
    *("encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("num_beam_groups", "diversity_penalty", "constraints", "force_words_ids", "forced_decoder_ids"),
    *("sequence_bias", "penalty_alpha", "dola_layers", "guidance_scale", "token_healing", "watermarking_config"),
    *("max_time", "assistant_ensemble_weight"),
)
"""Of transformers' generation config. Its other settings are followed, or have no bearing on a reply's tokens."""
_NEUTRAL_AT_ONE = ("typical_p", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale")
_UNREAD = re.compile(r"sets (\S+) = (.*), which is not supported and is ignored", re.DOTALL)
_IDLE_ALONE = ("sequence", "mirostat_tau", "mirostat_eta", "xtc_threshold", "penalty_last_n")
"""GGUF's sampling settings that only tune another one."""


def unread_notice(key: str, value: Any) -> str:
    """How a bundle records a setting of a GGUF file that nothing has read."""
    return f"sets {key} = {value!r}, which is not supported and is ignored"


def followed_generation(contents: Contents, ignored: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in contents.generation.items() if key not in ignored}


def settings_of(contents: Contents) -> set[str]:
    return {*contents.generation, *_unread(contents)}


def _unread(contents: Contents) -> dict[str, Any]:
    return {found[1]: found[2] for notice in contents.notices if (found := _UNREAD.fullmatch(notice))}


def check_settings(name: str, contents: Contents, ignored: Collection[str]) -> None:
    if unknown := set(ignored) - settings_of(contents):
        raise OptionError("ignore_setting", f"names {min(unknown)}, which {name} does not set")
    unread = _unread(contents)
    config = followed_generation(contents, ignored)
    unsupported = {
        key: value for key, value in unread.items() if key.removeprefix("general.sampling.") not in _IDLE_ALONE
    }
    for key in UNSUPPORTED:
        is_neutral = not config.get(key) or (config[key] == 1 and key in _NEUTRAL_AT_ONE)
        if not is_neutral and (config.get("do_sample") or key not in _OF_SAMPLING):
            unsupported[key] = config[key]
    if listed := ", ".join(f"{key} = {value!s:.60}" for key, value in unsupported.items() if key not in ignored):
        raise OptionError(
            "ignore_setting", f"must name each setting of {name} that is not supported, for it to run without: {listed}"
        )
