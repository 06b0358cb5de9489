"""`Net` on the CPU's kernels, which know weight types, norms and activations by name."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from max.dtype import DType
from max.graph import TensorType, ops

from architectures.backends.backend import GREEDY_LOOP, NEEDED_ROWS
from architectures.backends.operands import GraphNet
from architectures.backends.threads import ADAPTED_HANDLE_WORDS, HANDLE_WORDS
from architectures.layers.layout import Place
from architectures.layers.net import Epilogue, Net, Value
from architectures.layers.specs import Attention, Recurrent
from architectures.weights.specs import EXACT_HEAD, head_name
from kvcache.params import TOP_SCORES


class CpuNet(GraphNet):
    """Activations are [tokens, width]."""

    def norm(self, x: Value, name: str, *, residual: Value | None = None, factor: str | None = None) -> Value:
        multiplier = self._floats(factor) if factor else self._one
        operands = [x, self._floats(name), self._or_unused(residual), multiplier, self._threads]
        adds = residual is not None
        return self._call("norm", operands, list(x.shape), kind=self.config.norm, eps=self._eps, adds=adds)

    def multiply(self, x: Value, factors: Value, first_column: int) -> Value:
        return self._call("multiply", [x, factors, self._number(first_column), self._threads], list(x.shape))

    def join(self, left: Value, right: Value) -> Value:
        return ops.concat([left, right], axis=1)

    def recurrent(self, rows: Value, name: str) -> Value:
        layer, place = self.body.layers[name], self.body.cache.places[name]
        assert isinstance(layer, Recurrent)
        operands = [
            self.inputs[f"pool.{place.group}"],
            rows,
            *(self.inputs[each] for each in ("row_offsets", f"table.{place.group}", f"saves.{place.group}")),
            *(self._if_present(f"{name}.{part}") for part in ("filters", "filters.bias", "dynamics", "norm")),
            self._number(place.layer),
            self._threads,
        ]
        parameters: dict[str, float | str] = {
            "rule": layer.rule,
            "head_dim": layer.head_dim,
            "key_heads": layer.key_heads,
            "key_dim": layer.key_dim,
            "tiled": layer.tiled,
            "biased": f"{name}.filters.bias" in self.tensors,
            "eps": self._eps,
        }
        return self._call("recurrent", operands, [rows.shape[0], layer.outputs], **parameters)

    def experts(
        self,
        x: Value,
        logits: Value,
        name: str,
        *,
        chosen: int,
        normalizes: bool,
        norm: str,
        activation: str,
        bound: float = 1.0,
        scale: float = 1.0,
        residual: Value | None = None,
    ) -> Value:
        up, down = f"{name}.up", f"{name}.down"
        optional = [self._if_present(each) for each in (f"{up}.bias", f"{down}.bias", f"{name}.factors")]
        weights = [self._packed(up), self._packed(down), self._floats(norm), *optional]
        return self._call(
            "experts",
            [x, logits, *weights, self._or_unused(residual), self._threads],
            list(x.shape),
            up_type=self.tensors[up].dtype,
            down_type=self.tensors[down].dtype,
            inner=self.tensors[down].shape[1],
            chosen=chosen,
            normalizes=normalizes,
            has_factors=f"{name}.factors" in self.tensors,
            norm=self.config.norm,
            eps=self._eps,
            biased=f"{up}.bias" in self.tensors,
            activation=activation,
            bound=float(bound),
            scale=float(scale),
            adds=residual is not None,
        )

    def keep_needed_rows(self, *values: Value) -> list[Value]:
        renamed = {name.removeprefix("needed."): self.inputs[name] for name in NEEDED_ROWS}
        self.inputs = {**self.inputs, **renamed}
        self._rotations.clear()
        del self._threads_and_adapters
        return [self._rows(value, "needed_rows") for value in values]

    def head(self, hidden: Value) -> list[Value]:
        """The logits, then each row's log-sum-exp, best ids and best logits."""
        panels = self.inputs.get("head_panels", self._no_panels)
        logits = self._logits("head", hidden, head_name(self.tensors), panels)
        if EXACT_HEAD in self.tensors:
            _, top_ids, _ = self._scores(logits)
            logits = self._logits("rescore", hidden, EXACT_HEAD, logits, top_ids)
        return [logits, *self._scores(logits)]

    def run(self, forward: Callable[[Net], Value], hand_on: Callable[[Net, Value], Value]) -> list[Value]:
        """A decoder's graph is a loop. Each pass ends with the head, and may give the next one its best tokens.

        The results are the number of passes, and the last one's hidden states and head.
        """
        if "head_rows" not in self.inputs:
            return super().run(forward, hand_on)
        threads = self._threads  # Outside the loop, so that they stay for all passes.

        def one_pass(passes: Value, goes_on: Value, tokens: Value, states: Value, *_: Value) -> list[Any]:
            self._move_on(passes, tokens, states)
            hidden = forward(self)
            assert self.config.skips_rows == (hidden.shape[0] == "needed"), "keep_needed_rows goes with skips_rows"
            logits, *scores = self.head(self._rows(hidden, "head_rows"))
            states = hand_on(self, hidden)
            operands = [*(self.inputs[name] for name in GREEDY_LOOP), passes, states, *scores, threads]
            types = [passes.type, goes_on.type, tokens.type]
            return [*ops.inplace_custom("pipelines_next_pass", self.device, operands, types), states, logits, *scores]

        rows = self.inputs["head_rows"].shape[0]
        hidden_shape = ["needed" if self.config.skips_rows else "tokens", self.config.hidden_size]
        head_types = [self._float_type([rows, self.config.vocab_size]), *self._score_types(rows)]
        states = self.states if self.body.states_size else self._unset(self._float_type(hidden_shape))
        start = [self._number(0), ops.constant([True], DType.bool, self.device), self.tokens, states]
        passes, _, _, *results = ops.while_loop(
            [*start, *map(self._unset, head_types)], lambda _, goes_on, *__: goes_on.reshape([]), one_pass
        )
        return [passes, *results]

    def outputs(self, results: list[Value]) -> list[Value]:
        ops.inplace_custom("pipelines_stop_threads", self.device, [self.inputs["threads"], results[-1]])
        return results

    def _move_on(self, passes: Value, tokens: Value, states: Value) -> None:
        """To the pass that follows so many. A draft that sees the model caches nothing, and so stays in its place."""
        counting = () if self.body.attends_to_model else ("positions", "needed.positions", "lengths")
        moved = {name: self.inputs[name] + passes for name in counting if name in self.inputs}
        self.inputs = {**self.inputs, **moved, "tokens": tokens, "states": states}

    def _logits(self, kernel: str, hidden: Value, matrix: str, *operands: Value) -> Value:
        bias, activation, scale, _ = self._head_epilogue
        return self._call(
            kernel,
            [hidden, self._packed(matrix), self._if_present(bias), *operands, self._threads_and_adapters],
            [hidden.shape[0], self.tensors[matrix].shape[0]],
            weight_type=self.tensors[matrix].dtype,
            biased=bias in self.tensors,
            activation=activation or "none",
            scale=float(scale),
        )

    def _scores(self, logits: Value) -> list[Value]:
        results = ops.custom(
            "pipelines_scores", self.device, [logits, self._threads], self._score_types(logits.shape[0])
        )
        return [value.tensor for value in results]

    def _score_types(self, rows: Any) -> list[TensorType]:
        top_ids = TensorType(DType.int32, [rows, TOP_SCORES], self.device)
        return [self._float_type([rows]), top_ids, self._float_type([rows, TOP_SCORES])]

    def _unset(self, kind: TensorType) -> Value:
        return ops.custom("pipelines_unset", self.device, [self._threads], [kind])[0].tensor

    def _embed(self, name: str, ids: Value, media: Value | None, onto: Value | None, shift: int, scale: float) -> Value:
        return self._call(
            "embedding",
            [ids, self._packed(name), self._or_unused(media), self._or_unused(onto), self._threads],
            [ids.shape[0], self.tensors[name].shape[1]],
            weight_type=self.tensors[name].dtype,
            shift=shift,
            scale=float(scale),
            has_media=media is not None,
            adds=onto is not None,
        )

    def _matmul(self, x: Value, name: str, norm: str | None, epilogue: Epilogue) -> Value:
        bias, activation, scale, residual = epilogue
        info, biased = self.tensors[name], bias in self.tensors
        optional = [self._optional(norm), self._if_present(bias), self._or_unused(residual)]
        return self._call(
            "linear",
            [x, self._packed(name), *optional, self._threads_and_adapters],
            [x.shape[0], info.shape[0] // 2 if info.gated else info.shape[0]],
            weight_type=info.dtype,
            norm=self.config.norm if norm else "none",
            eps=self._eps,
            biased=biased,
            activation=activation or "none",
            scale=float(scale),
            gated=info.gated,
            adds=residual is not None,
        )

    def _joined_matmuls(self, x: Value, names: list[str], norm: str | None, activation: str | None) -> Value:
        biased = f"{names[0]}.bias" in self.tensors
        outputs = [self.tensors[name].shape[0] for name in names]
        if len(names) == 2:  # The op always takes three.
            names, outputs = [*names, names[-1]], [*outputs, 0]
        biases = [self._if_present(f"{name}.bias") for name in names]
        return self._call(
            "joined_linear",
            [x, *map(self._packed, names), *biases, self._optional(norm), self._threads_and_adapters],
            [x.shape[0], sum(outputs)],
            **{f"type{i}": self.tensors[name].dtype for i, name in enumerate(names)},
            **{f"outputs{i}": count for i, count in enumerate(outputs)},
            norm=self.config.norm if norm else "none",
            eps=self._eps,
            biased=biased,
            activation=activation or "none",
        )

    def _attention(self, rows: Value, layer: Attention, place: Place) -> Value:
        operands = [
            self.inputs[f"pool.{place.group}"],
            rows,
            *self._batch(layer, place),
            self._rotation(layer.rope) if layer.rope else self._unused,
            self._optional(layer.head_norms),
            self._optional(layer.bias),
            self._optional(layer.sinks),
            self._number(place.layer),
            self._threads,
        ]
        parameters: dict[str, float | str] = {
            "dim": layer.head_dim,
            "scale": float(layer.scale),
            "cap": float(layer.cap),
            "stores": layer.sees in ("past", "all") and not layer.shares,
            "causal": layer.sees in ("past", "model"),
            # The model has no key yet for a draft's own token.
            "window": max(layer.window - 1, 0) if layer.sees == "model" else layer.window,
            "rotates": layer.rope is not None,
            "norm": self.config.norm if layer.head_norms else "none",
            "eps": self._eps,
            "norms_values": layer.norms_values,
            "biased": layer.bias is not None,
            "has_sinks": layer.sinks is not None,
            "gated": layer.gated,
        }
        return self._call("attention", operands, [rows.shape[0], layer.heads * layer.head_dim], **parameters)

    def _store_source(self, keys_and_values: Value, layer: Attention, place: Place) -> None:
        pool = self.inputs[f"pool.{place.group}"]
        batch = self._batch(layer, place)
        operands = [pool, keys_and_values, *batch, self._number(place.layer), self._threads, self.inputs["threads"]]
        ops.inplace_custom("pipelines_store", self.device, operands, parameters={"dim": layer.head_dim})

    def _cosines_and_sines(self, rope: str) -> Value:
        shape = [self.positions.shape[0], 2 * self.tensors[rope].shape[1]]
        return self._call("rotation", [self.positions, self._floats(rope)], shape)

    def _rows(self, x: Value, numbers: str) -> Value:
        rows = self.inputs[numbers].tensor
        return self._call("rows", [x, rows, self._threads], [rows.shape[0], x.shape[1]])

    def _if_present(self, name: str) -> Value:
        return self._optional(name if name in self.tensors else None)

    def _or_unused(self, value: Value | None) -> Value:
        return self._unused if value is None else value

    @property
    def _no_panels(self) -> Value:
        return ops.constant(np.zeros(0, np.int32), DType.int32, self.device)

    @cached_property
    def _one(self) -> Value:
        return ops.constant([[1.0]], DType.float32, self.device)

    @cached_property
    def _threads(self) -> Value:
        handle = TensorType(DType.int64, [HANDLE_WORDS], self.device)
        memory = self.inputs["threads"]
        return ops.inplace_custom("pipelines_start_threads", self.device, [memory], [handle])[0].tensor

    @cached_property
    def _threads_and_adapters(self) -> Value:
        operands = [self.inputs["adapters"], self.inputs["matrices"], self._threads]
        handle = TensorType(DType.int64, [ADAPTED_HANDLE_WORDS], self.device)
        return ops.custom("pipelines_with_adapters", self.device, operands, [handle])[0].tensor

    @property
    def _eps(self) -> float:
        return float(self.config.norm_eps)
