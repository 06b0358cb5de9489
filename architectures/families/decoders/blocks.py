"""The blocks of the families whose layers are not all Llama's. Each adds its result to the residual stream."""

from collections.abc import Callable
from typing import Any

from architectures.errors import CheckpointError
from architectures.families.decoders.llama import LlamaConfig
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers, Recurrent
from architectures.weights.specs import Spec, linear


def parse_experts(count: int, chosen: int, size: int) -> dict[str, Any]:
    """The fields of a config that has experts."""
    if count < 1:
        raise CheckpointError(f"the config gives {count} experts; it must have some")
    return {"experts": count, "chosen_experts": chosen, "expert_size": size}


def layers(c: LlamaConfig, recurrent: Recurrent, attention: Callable[[int], Attention]) -> Layers:
    found: dict[str, Attention | Recurrent] = {}
    for i in range(c.layers):
        if i in c.recurrent_layers:
            found[f"{i}.recurrent"] = recurrent
        else:
            found[f"{i}.attention"] = attention(i)
    return found


def mixer(net: Net, c: LlamaConfig, x: Value, i: int, *, scale: float = 1.0) -> Value:
    """The block that looks at earlier tokens: attention, or a recurrent layer."""
    if i in c.recurrent_layers:
        mixed = net.recurrent(net.linear(x, f"{i}.in", norm=f"{i}.attention_norm"), f"{i}.recurrent")
    else:
        mixed = net.attention(net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm"), f"{i}.attention")
    return net.linear(mixed, f"{i}.out", scale=scale, residual=x)


def mlp(net: Net, c: LlamaConfig, x: Value, i: int, *, scale: float = 1.0) -> Value:
    inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
    return net.linear(inner, f"{i}.down", scale=scale, residual=x)


def experts(net: Net, c: LlamaConfig, x: Value, i: int, *, router_norm: str | None = None, **options: Any) -> Value:
    """The options are those of `Net.experts`. The residual may have a shared expert's result in it already."""
    logits = net.linear(x, f"{i}.router", norm=router_norm or f"{i}.mlp_norm")  # [tokens, experts]
    usual = {"norm": f"{i}.mlp_norm", "activation": c.activation, "residual": x}
    routing = {"chosen": c.chosen_experts, "normalizes": c.normalizes_experts}
    settled: dict[str, Any] = usual | routing | options
    return net.experts(x, logits, f"{i}.experts", **settled)


def expert_weights(c: LlamaConfig, i: int, module: str, router: str, *, bias: bool = False) -> dict[str, Spec]:
    """`module` holds the stacks of `weights/stacks.py`. Both names are within the layer."""
    hidden, inner, stacks = c.hidden_size, c.expert_size, f"model.layers.{i}.{module}"
    up = {f"{stacks}.gate_proj": inner, f"{stacks}.up_proj": inner}
    return {
        **linear(f"{i}.router", {f"model.layers.{i}.{router}": c.experts}, hidden, bias=bias, role="router"),
        **linear(f"{i}.experts.up", up, hidden, bias=bias, gated=True, experts=c.experts),
        **linear(f"{i}.experts.down", {f"{stacks}.down_proj": hidden}, inner, bias=bias, experts=c.experts),
    }
