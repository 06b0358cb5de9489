"""GGUF files, and edited copies of them."""

import gguf
import numpy as np

from benchmarks.gguf_writer import write_gguf

Type = gguf.GGMLQuantizationType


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


def random_k_blocks(rng, kind, rows, columns):
    """The gguf library reads the K types but cannot write them. Any bytes are valid; the scales keep them small."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    if kind == Type.Q4_K:
        blocks[..., :4] = np.array([3e-4, 7.5 * 3e-4], np.float16).view(np.uint8)
    else:
        blocks[..., -2:] = np.array([5e-5], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)
