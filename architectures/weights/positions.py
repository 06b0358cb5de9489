"""Tables that depend on position: RoPE frequencies and relative attention biases."""

import math
from dataclasses import dataclass, replace

import numpy as np

from architectures.config import HubConfig, require
from architectures.errors import CheckpointError
from architectures.weights.specs import HOST_PREFIX, Array
from kvcache.params import PAGE_SIZE

LONG_ROPE = f"{HOST_PREFIX}long_rope"
"""The table that stands in for `rope` in a context beyond a config's `short_positions`."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True, kw_only=True)
class Rope:
    theta: float
    scaling: str = "default"
    factor: float = 1.0
    original_positions: int = 0
    slow_turns: float = 0.0
    """Pairs that turn fewer times than this over the original context are slowed by the whole factor."""
    fast_turns: float = 0.0
    """Pairs that turn more often than this are left alone. Those between are blended."""
    whole_ramp: bool = True
    magnitude: float = 1.0
    divisors: tuple[float, ...] = ()
    """One for each pair, where a GGUF file has worked the scaling out already, and for long RoPE."""
    share: float = 1.0
    """Of a head's values, those that turn. They are its first ones; if `proportional`, its fastest pairs."""

    def reach(self, declared: int) -> int:
        """Qwen's makers add YaRN to a config and leave max_position_embeddings as it was."""
        return max(declared, int(self.factor * self.original_positions)) if self.scaling == "yarn" else declared


def parse_rope(hub: HubConfig, layer_type: str | None = None, *, partial: bool = False) -> Rope:
    """`layer_type` is for configs that set RoPE by layer. Only some families can turn a `partial` head."""
    given = hub["rope_parameters"][layer_type] if layer_type else hub["rope_parameters"]
    if not partial and given.get("rope_type") != "proportional":
        require(given, partial_rotary_factor=1.0)
    divisors = given.get("divisors", ())
    return replace(_scaled(hub, given), divisors=tuple(divisors), share=given.get("partial_rotary_factor") or 1.0)


def parse_long_rope(hub: HubConfig) -> tuple[Rope, Rope]:
    """One for contexts up to the original length, and one for those beyond."""
    given = hub["rope_parameters"]
    original = given["original_max_position_embeddings"]
    factor = given.get("factor") or hub["max_position_embeddings"] / original
    short = Rope(
        theta=float(given["rope_theta"]),
        scaling="longrope",
        original_positions=original,
        magnitude=given.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), original)),
        divisors=tuple(map(float, given["short_factor"])),
        share=given.get("partial_rotary_factor") or 1.0,
    )
    return short, replace(short, divisors=tuple(map(float, given["long_factor"])))


def _scaled(hub: HubConfig, given: HubConfig) -> Rope:
    theta, scaling = float(given["rope_theta"]), given.get("rope_type", "default")
    if scaling not in _ROPE_TYPES:
        raise CheckpointError(f"RoPE type {scaling!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    if scaling == "default":
        return Rope(theta=theta)
    if scaling in ("linear", "proportional"):
        return Rope(theta=theta, scaling=scaling, factor=given.get("factor", 1.0))
    original = given["original_max_position_embeddings"]
    factor = given["factor"] or hub["max_position_embeddings"] / original
    if scaling == "yarn":
        slow, fast = given.get("beta_slow") or 1, given.get("beta_fast") or 32
        magnitude = _yarn_magnitude(given, factor)
    else:
        slow, fast = given["low_freq_factor"], given["high_freq_factor"]
        magnitude = 1.0
    return Rope(
        theta=theta,
        scaling=scaling,
        factor=factor,
        original_positions=original,
        slow_turns=slow,
        fast_turns=fast,
        whole_ramp=given.get("truncate", True),
        magnitude=magnitude,
    )


def _yarn_magnitude(given: HubConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("attention_factor") is not None:
        return float(given["attention_factor"])
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
    return 1 + growth


def rope_table(rope: Rope, head_dim: int) -> Array:
    """Each pair's frequency above its magnitude."""
    turning = int(head_dim * rope.share)
    dim = head_dim if rope.scaling == "proportional" else turning
    if dim % 2 or not 0 < dim <= head_dim:
        raise CheckpointError(f"RoPE turns pairs, and cannot turn {dim} values of a head_dim of {head_dim}")
    if len(rope.divisors) not in (0, dim // 2):
        raise CheckpointError(f"{len(rope.divisors)} RoPE factors do not fit a head of {dim}")

    def make() -> np.ndarray:
        # Rounded where training rounded them: at long range the last bit of a frequency shows.
        exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
        slowed = _slowed_share(rope, frequencies)
        frequencies = (1 - slowed) * frequencies + slowed * frequencies / rope.factor
        frequencies[turning // 2 :] = 0
        return np.stack([frequencies / np.array(rope.divisors or 1), np.full(dim // 2, rope.magnitude)])

    return Array({}, (2, dim // 2), make)


def _slowed_share(rope: Rope, frequencies: np.ndarray) -> np.ndarray:
    pairs = len(frequencies)
    if rope.scaling == "llama3":
        turns = frequencies * (rope.original_positions / math.tau)
        return np.clip((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns), 0, 1)
    if rope.scaling == "yarn":
        first, last = (
            pairs * math.log(rope.original_positions / (math.tau * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.whole_ramp:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return np.ones(pairs)


def relative_bias(source: str, heads: int, buckets: int, max_distance: int = 128, *, causal: bool = False) -> Array:
    """Spreads T5's buckets into [head, key position less query position].

    All distances past `max_distance` share a bucket. The table runs a page further at each end, so that the
    kernel can clamp the first distance of a vector and load the rest.
    """
    reach = max_distance + PAGE_SIZE

    def make(learned: np.ndarray) -> np.ndarray:
        offsets = np.arange(-reach, reach + 1)
        side = buckets if causal else buckets // 2
        distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
        exact = side // 2
        # The nudge keeps a distance that falls exactly on a boundary from rounding below it.
        spread = np.log(np.maximum(distances, exact) / exact) / math.log(max_distance / exact) + 1e-9
        far = np.minimum(exact + (spread * (side - exact)).astype(int), side - 1)
        bucket = np.where(distances < exact, distances, far)
        if not causal:
            bucket += side * (offsets > 0)
        return learned[bucket].T

    return Array({source: (buckets, heads)}, (heads, 2 * reach + 1), make)
