"""Split GGUF files, as the gguf library writes them."""

import gguf


def split_gguf(path, target, tensors_each=8, *, empty_first=False, edit=list):
    """The parts, in order, named after `target`. `edit` may change the list of tensors."""
    reader = gguf.GGUFReader(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    family = reader.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(target, family, split_max_tensors=tensors_each, small_first_shard=empty_first)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            out.add_key_value(key, field.contents(), *field.types)
    for tensor in edit(reader.tensors):
        out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.format_shard_names(target)
