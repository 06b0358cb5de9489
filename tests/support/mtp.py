"""Qwen3.5's layer for multi-token prediction, which transformers lacks: in NumPy, and trained in torch."""

import json

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from benchmarks.hybrids import mtp_module
from tests.support.checkpoints import byte_tokenizer, save_tokenizer, tiny_settings


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _gated(x, gate, up, down):
    opened = x @ gate.T
    return (opened * _sigmoid(opened) * (x @ up.T)) @ down.T


class Mtp:
    """DeepSeek-V3's module (its report, section 2.2) with one of Qwen3.5's layers of gated attention, in float64."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {name: each.astype(np.float64) for name, each in load_file(folder / "model.safetensors").items()}

    def run(self, states, tokens):
        """Each token follows the position of its state. Gives the next states, and their logits."""
        table = self.weights["model.embed_tokens.weight"]
        halves = self._norm(table[tokens], "pre_fc_norm_embedding"), self._norm(states, "pre_fc_norm_hidden")
        x = np.hstack(halves) @ self._weight("fc").T
        x = x + self._attention(self._norm(x, "layers.0.input_layernorm"))
        x = self._norm(x + self._feed_forward(self._norm(x, "layers.0.post_attention_layernorm")), "norm")
        return x, x @ self.weights.get("lm_head.weight", table).T

    def _weight(self, name):
        return self.weights[f"mtp.{name}.weight"]

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * (1 + self._weight(name))

    def _rotated(self, x):
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] * rope["rope_theta"] ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def _attention(self, x):
        count, size, name = len(x), self.config["head_dim"], "layers.0.self_attn"
        queries, gates = np.split((x @ self._weight(f"{name}.q_proj").T).reshape(count, -1, 2 * size), 2, -1)
        keys, values = ((x @ self._weight(f"{name}.{each}_proj").T).reshape(count, -1, size) for each in "kv")
        queries, keys = (self._rotated(self._norm(y, f"{name}.{n}_norm")) for y, n in ((queries, "q"), (keys, "k")))
        keys, values = (each.repeat(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(size)
        mixed = np.einsum("hqk,khd->qhd", _softmax(np.where(np.tri(count), scores, -np.inf)), values)
        return (mixed * _sigmoid(gates)).reshape(count, -1) @ self._weight(f"{name}.o_proj").T

    def _mlp(self, x, name):
        return _gated(x, *(self._weight(f"layers.0.{name}.{each}_proj") for each in ("gate", "up", "down")))

    def _feed_forward(self, x):
        if "num_experts" not in self.config:
            return self._mlp(x, "mlp")
        scores = x @ self._weight("layers.0.mlp.gate").T
        least = np.sort(scores)[:, -self.config["num_experts_per_tok"], None]
        shares = _softmax(np.where(scores >= least, scores, -np.inf))
        routed = sum(shares[:, [i]] * self._mlp(x, f"mlp.experts.{i}") for i in range(shares.shape[1]))
        opened = _sigmoid(x @ self._weight("layers.0.mlp.shared_expert_gate").T)
        return routed + opened * self._mlp(x, "mlp.shared_expert")


def trained(folder, text, steps):
    """A tiny Qwen3.5 that learns to continue this text, while its layer learns the two tokens after the next."""
    torch.manual_seed(0)
    settings = tiny_settings("qwen3_5_text", mtp_num_hidden_layers=1)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**settings))
    model.mtp = mtp = mtp_module(model)
    ids, optimizer = torch.tensor(byte_tokenizer().encode(text).ids), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)

    def loss_of(states, targets):
        return torch.nn.functional.cross_entropy(model.lm_head(states).transpose(1, 2), targets)

    def guess(states, tokens):
        halves = mtp.pre_fc_norm_embedding(model.model.embed_tokens(tokens)), mtp.pre_fc_norm_hidden(states)
        positions = torch.arange(tokens.shape[1]).expand(3, *tokens.shape)
        rope = model.model.rotary_emb(states, positions)
        return mtp.norm(mtp.layers[0](mtp.fc(torch.cat(halves, -1)), position_embeddings=rope))

    with torch.enable_grad():
        for _ in range(steps):
            batch = ids.unfold(0, 67, 1)[torch.randint(len(ids) - 66, (8,))]
            states = model.model(batch[:, :64], use_cache=False).last_hidden_state
            loss = loss_of(states, batch[:, 1:65])
            for ahead in (1, 2):
                states = guess(states, batch[:, ahead : ahead + 64])
                loss = loss + loss_of(states, batch[:, ahead + 1 : ahead + 65]) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.save_pretrained(folder)
    save_tokenizer(folder, byte_tokenizer())
    return folder
