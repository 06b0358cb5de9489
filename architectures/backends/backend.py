"""What each set of kernels can run, and the inputs that it takes beside the batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from architectures.backends.inputs import Input
from architectures.backends.threads import THREAD_POOL
from architectures.layers.layout import Body

BackendName = Literal["continuous", "naive"]
"""As `--cache-strategy` and a bundle's manifest name them."""

ADAPTERS = {"adapters": Input("int64", ("runs", 3)), "matrices": Input("int64", ("matrices",))}
"""The start, end and adapter's address of each run of rows that have one; and each matrix's address, by number."""


@dataclass(frozen=True)
class Backend:
    name: BackendName
    own_inputs: Callable[[str, Body], dict[str, Input]]
    lacks: tuple[str, ...]
    """The features that it cannot run."""
    refused_options: Mapping[str, str]
    """The options of loading that mean nothing here, each with the reason."""
    fixed_options: Mapping[str, str]
    """Of those, the values that it runs with anyway."""


NEEDED_ROWS = {
    "needed_rows": Input("int32", ("needed",)),
    "needed.positions": Input("int32", ("needed",)),
    "needed.row_offsets": Input("int32", ("offsets",)),
    "needed.adapters": Input("int64", ("needed_runs", 3)),
}
"""The rows that go on after `Net.keep_needed_rows`, and the batch's inputs for those."""


HEAD_ROWS = {"head_rows": Input("int32", ("rows",)), "head_panels": Input("int32", ("panels",))}
"""The rows that go through the head; and for a draft, the panels of the head that it scores, or none for all."""
GREEDY_LOOP = {
    "trail.tokens": Input("int32", ("later_passes", "trail_rows"), mutable=True),
    "trail.margins": Input("float32", ("later_passes", "trail_rows"), mutable=True),
    "trail.hidden": Input("float32", ("later_passes", "trail_rows", "trail_width"), mutable=True),
    "watched": Input("int32", ("watched",)),
    "least_margin": Input("float32", (1,)),
}
"""For `kernels/greedy.mojo`. With an empty trail, a graph makes one pass."""


def _cpu_inputs(graph: str, body: Body) -> dict[str, Input]:
    inputs = HEAD_ROWS | GREEDY_LOOP if graph == "decode" else {}
    if graph != "head" and body.config.skips_rows:
        inputs |= NEEDED_ROWS
    return {**inputs, **ADAPTERS, "threads": THREAD_POOL}


def _portable_inputs(graph: str, body: Body) -> dict[str, Input]:
    """Only their sizes matter: into how many parts a sum is split, and how many keys the longest sequence has."""
    sizes = ["parts"]
    if graph != "head":
        sizes.append("keys")
    if graph == "decode" and body.attends_to_source:
        sizes.append("source_keys")
    return {name: Input("int32", (name,)) for name in sizes}


CPU = Backend(
    name="continuous",
    own_inputs=_cpu_inputs,
    lacks=(),
    refused_options={"pad_to_multiple_of": "applies only to the naive cache strategy; continuous pads nothing"},
    fixed_options={},
)
PORTABLE = Backend(
    name="naive",
    own_inputs=_portable_inputs,
    lacks=("recurrent layers", "a mixture of experts", "adapters", "drafts"),
    refused_options={
        "threads": "applies only to the continuous cache strategy; naive uses every core",
        "speculate": "applies only to the continuous cache strategy, where it is exact",
        "kv_cache_dtype": "applies only to the continuous cache strategy; naive keeps float32",
    },
    fixed_options={"kv_cache_dtype": "float32"},
)
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (CPU, PORTABLE)}


def default_backend(device: str) -> Backend:
    return CPU if device == "cpu" else PORTABLE
