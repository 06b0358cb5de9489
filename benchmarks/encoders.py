"""The other engines that embed and rerank, each at its best batch size."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import STORE, errors
from benchmarks import workloads as work
from benchmarks.avx2 import hide_beyond_avx2
from benchmarks.openvino_setup import openvino_settings
from benchmarks.workloads import THREADS, Checked, Measure, fastest, rate

Run = Callable[[int], np.ndarray]
"""Takes a batch size, and gives each text's unit vector, or its score."""
_BATCH_SIZES = (1, 4, 16, 32)
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def _items(name: str) -> list[Any]:
    texts = work.mixed_texts(work.TEXT_COUNTS[name])
    return [(work.QUERY, text) for text in texts] if name == work.RERANKER else texts


def _at_best_batch_size(name: str, run: Run) -> Measure:
    run(_BATCH_SIZES[1])
    best = fastest([rate(work.TEXT_COUNTS[name], functools.partial(run, size)) for size in _BATCH_SIZES])
    return Checked(best, lambda: errors.of_encoder(name, run(_BATCH_SIZES[1])))


def with_sentence_transformers(name: str) -> Run:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(THREADS)
    items = _items(name)
    if name == work.RERANKER:
        ranker = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Sigmoid())
        return lambda size: ranker.predict(items, batch_size=size)
    model = SentenceTransformer(name, device="cpu")
    return lambda size: model.encode(items, batch_size=size, normalize_embeddings=True)


def sentence_transformers(name: str) -> Measure:
    return _at_best_batch_size(name, with_sentence_transformers(name))


def onnx_runtime(name: str, *, int8: bool = False) -> Measure:
    hide_beyond_avx2()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(_onnx_file(name, int8=int8), options)
    names = [each.name for each in session.get_inputs()]
    return _in_batches(name, lambda inputs: session.run(None, {each: inputs[each] for each in names})[0])


def openvino(name: str) -> Measure:
    """By default, which is bfloat16 on a processor that has it."""
    settings = openvino_settings()
    from openvino import Core

    model = Core().compile_model(_onnx_file(name, int8=False), "CPU", settings)
    names = [each.any_name for each in model.inputs]
    return _in_batches(name, lambda inputs: model({each: inputs[each] for each in names}, share_outputs=True)[0])


def _in_batches(name: str, infer: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Measure:
    """Sorted by length, so that little is padded."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, items = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), _items(name)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def run(size: int) -> np.ndarray:
        encodings = tokenizer.encode_batch_fast(items)
        order, results = np.argsort([len(each) for each in encodings]), []
        for start in range(0, len(order), size):
            batch = [encodings[index] for index in order[start : start + size]]
            arrays = np.zeros((len(_INPUTS), len(batch), len(batch[-1])), np.int64)
            for row, each in enumerate(batch):
                arrays[:, row, : len(each)] = each.ids, each.attention_mask, each.type_ids
            outputs = infer(dict(zip(_INPUTS, arrays, strict=True)))
            if name == work.RERANKER:
                results.append(1 / (1 + np.exp(-outputs[:, 0])))
            else:
                sums = np.einsum("btd,bt->bd", outputs, arrays[1].astype(np.float32))
                results.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(results)[np.argsort(order)]

    return _at_best_batch_size(name, run)


def _onnx_file(name: str, *, int8: bool) -> str:
    """MiniLM's are published. The others are exported here, and quantized with ONNX Runtime's own defaults."""
    from huggingface_hub import hf_hub_download

    if name == work.MINILM:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{'_quantized' if int8 else ''}.onnx")
    folder = STORE / f"onnx-{name.replace('/', '-')}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            _export(name, Path(scratch, "made"))
            Path(scratch, "made").rename(folder)
    return str(folder / ("int8.onnx" if int8 else "float32.onnx"))


def _export(name: str, folder: Path) -> None:
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic

    kind = transformers.AutoModelForSequenceClassification if name == work.RERANKER else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    example = transformers.AutoTokenizer.from_pretrained(name)(_items(name)[:2], padding=True, return_tensors="pt")
    names = [each for each in _INPUTS if each in example]

    class Positional(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    wrapper = Positional()
    wrapper.model = model
    folder.mkdir()
    axes = {each: {0: "batch", 1: "tokens"} for each in names}
    inputs = tuple(example[each] for each in names)
    torch.onnx.export(
        wrapper.eval(), inputs, folder / "float32.onnx", input_names=names, dynamic_axes=axes, dynamo=False
    )
    quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx")
