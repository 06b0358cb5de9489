"""The inputs that a model's graphs take on any backend. `pipelines/models/batcher.py` fills them."""

from dataclasses import dataclass

from architectures.layers.layout import Body
from kvcache.params import SlotSpec


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple[int | str, ...]
    """A name stands for a size that is given at run time."""
    mutable: bool = False


def batch_inputs(graph: str, body: Body) -> dict[str, Input]:
    """In order. A batch is ragged: one vector has all its tokens, and `row_offsets` says where each sequence starts."""
    hidden_size, axes = body.config.hidden_size, body.config.position_axes
    if graph == "head":
        return {"hidden": Input("float32", ("rows", hidden_size))}
    inputs = {
        "tokens": Input("int32", ("tokens",)),
        "positions": Input("int32", ("tokens",) if axes == 1 else (axes, "tokens")),
        "media": Input("float32", ("media_rows", hidden_size)),
        "row_offsets": Input("int32", ("offsets",)),
        "lengths": Input("int32", ("batch",)),
    }
    if body.states_size:
        del inputs["media"]
        inputs["states"] = Input("float32", ("tokens", body.states_size))
    if graph == "encode":
        inputs["segments"] = Input("int32", ("tokens",))
    has_source = graph == "decode" and body.attends_to_source
    if has_source:
        inputs["source_offsets"] = Input("int32", ("source_offsets",))
        inputs["source_lengths"] = Input("int32", ("sources",))
    for number, group in enumerate(body.cache.params.groups):
        if not group.layers:
            continue
        units = f"units{number}"
        if isinstance(group, SlotSpec):
            inputs[f"pool.{number}"] = Input(group.dtype, (units, *group.shape), mutable=True)
            inputs[f"table.{number}"] = Input("int32", ("batch",))
            inputs[f"saves.{number}"] = Input("int32", ("tokens",))
            continue
        *sizes, _ = group.shape  # The last follows from the cache's type, which is not compiled in.
        inputs[f"pool.{number}"] = Input(group.dtype, (units, *sizes, f"bytes{number}"), mutable=True)
        inputs[f"table.{number}"] = Input("int32", ("batch", f"width{number}"))
        if has_source:
            inputs[f"source_table.{number}"] = Input("int32", ("sources", f"source_width{number}"))
    return inputs
