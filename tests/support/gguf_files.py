"""GGUF files, and edited copies of them."""

import gguf
import numpy as np

from benchmarks.gguf_writer import write_gguf
from tests.support.blocks import Type, random_blocks
from tests.support.checkpoints import copy_of, tiny


def as_gguf(folder, path, kind="F32"):
    write_gguf(folder, path, kind)
    return path


def edited_gguf(path, fields=None, tensors=None):
    """Sets fields, or removes them with None. `tensors` edits a dictionary from names to (type, stored array)."""
    reader, fields = gguf.GGUFReader(path), fields or {}
    target = path.with_stem(path.stem + "-edited")
    out = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*fields, "general.architecture"):
            out.add_key_value(key, field.contents(), *field.types)
    for key, value in fields.items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.tensor_type, tensor.data) for tensor in reader.tensors}
    if tensors:
        tensors(stored)
    for name, (kind, data) in stored.items():
        out.add_tensor(name, data, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return target


MISMATCHED = {"model.layers.1.mlp.gate_proj": Type.IQ2_XXS, "model.layers.1.mlp.up_proj": Type.Q4_K}
"""A type without a kernel, and one that cannot share panels with it."""
MIXED_TYPES = {
    "model.embed_tokens": Type.Q6_K,
    "model.layers.0.self_attn.q_proj": Type.Q4_0,
    "model.layers.0.self_attn.k_proj": Type.Q4_1,
    "model.layers.0.self_attn.v_proj": Type.Q5_0,
    "model.layers.0.self_attn.o_proj": Type.Q5_1,
    "model.layers.0.mlp.gate_proj": Type.Q4_K,
    "model.layers.0.mlp.up_proj": Type.Q4_K,
    "model.layers.0.mlp.down_proj": Type.Q5_K,
    "model.layers.1.self_attn.q_proj": Type.IQ4_NL,
    "model.layers.1.self_attn.k_proj": Type.MXFP4,
    "model.layers.1.self_attn.v_proj": Type.Q2_K,
    "model.layers.1.self_attn.o_proj": Type.Q3_K,
    "model.layers.1.mlp.down_proj": Type.IQ4_XS,
    **MISMATCHED,
}


def mixed_gguf(tmp_path):
    """A file with every type, and a float32 checkpoint with the values that its bundle should hold."""
    folder = tiny(tmp_path / "checkpoint", "qwen3", hidden_size=256, intermediate_size=256, head_dim=64)
    names, rng = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), np.random.default_rng(0)
    blocks = {}

    def dequantized(weights):
        for module, kind in MIXED_TYPES.items():
            stored = random_blocks(rng, kind, *weights[f"{module}.weight"].shape)
            blocks[f"{names.get_name(module)}.weight"] = kind, stored
            values = gguf.dequantize(stored, kind)
            if module in MISMATCHED:
                values = gguf.dequantize(gguf.quantize(values, Type.Q8_0), Type.Q8_0)
            weights[f"{module}.weight"] = values

    widened = copy_of(folder, tmp_path / "copy", tensors=dequantized)
    return edited_gguf(as_gguf(folder, tmp_path / "a.gguf"), tensors=lambda stored: stored.update(blocks)), widened
