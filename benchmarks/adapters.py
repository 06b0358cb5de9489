"""Several LoRA adapters in one batch, beside the same batch on the base."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks import SMOL, STORE, ours
from benchmarks.workloads import Measure, rate, token_ids

ADAPTERS = 4
RANK = 16


def _random_adapter(size: str, seed: int) -> Path:
    """On every matrix of every layer, in float32, as peft saves a usual fine-tune."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    folder = STORE / "adapters" / f"{size}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    chance, factors = np.random.default_rng(seed), {}
    with safe_open(hf_hub_download(SMOL.format(size), "model.safetensors"), "numpy") as base:
        for name in filter(lambda name: name.endswith("_proj.weight"), base.keys()):
            outputs, inputs = base.get_slice(name).get_shape()
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
                factors[key] = 0.02 * chance.standard_normal(shape, np.float32)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def batch(size: str, sequences: int, prompt: int, new: int, *, adapted: bool) -> Measure:
    """Each of four callers has a quarter of the sequences. Counts the prompts' tokens if they are the longer part."""
    base, pool = ours.load(size), ThreadPoolExecutor(ADAPTERS)
    models = [base.with_adapter(_random_adapter(size, seed)) if adapted else base for seed in range(ADAPTERS)]

    def call(number: int) -> object:
        prompts = [token_ids(prompt, seed) for seed in range(number, sequences, ADAPTERS)]
        return models[number].generate(prompts, max_new_tokens=new, ignore_eos=True)

    return rate(sequences * max(prompt, new), lambda: list(pool.map(call, range(ADAPTERS))))
