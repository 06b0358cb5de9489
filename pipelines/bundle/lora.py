"""Reads a LoRA adapter as peft saves it. Whatever peft would act on, and we would not, is refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from architectures.matching import WITHOUT_EFFECT, name_some
from architectures.weights.adapters import Factors, adaptable
from architectures.weights.stored import Stored, read_safetensors
from pipelines.bundle.resolve import Bundle
from pipelines.checkpoints.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFiles
from pipelines.errors import PipelinesError

_FOLLOWED = """
    r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    base_model_name_or_path revision
""".split()  # noqa: SIM905
_WITHOUT_EFFECT = """
    task_type auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out layers_pattern megatron_core
    qalora_group_size eva_config corda_config astra_config lora_ga_config loftq_config runtime_config
    ensure_weight_tying unsloth_fixed
""".split()  # noqa: SIM905
"""They matter only in training, or beside something that is refused."""
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start change the base's weights too, each time that peft loads the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_NOT_TEXT = re.compile(r"(^|\.)(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio)\.")
_MERGE = "merge it into its base with peft's merge_and_unload()"


class MisfitError(PipelinesError):
    """The adapter may be sound, but is not for this model."""


def read_factors(files: AdapterFiles, bundle: Bundle) -> dict[str, Factors]:
    """Under the names that the family's `weights` uses."""
    config = files.read()
    _check_config(config, files.name)
    modules = _modules(files)
    shapes = adaptable(bundle.weights.recipes)
    spellings = bundle.plan.architecture.names([f"{module}.weight" for module in modules])
    factors = {}
    for name, spelling in spellings.items():
        module = spelling.removesuffix(".weight")
        if name not in shapes:
            _check_unused(name, module, files.name, bundle)
            continue
        a, b = modules[module]["A"], modules[module]["B"]
        if (found := (b.shape[0], a.shape[1])) != shapes[name]:
            raise MisfitError(
                f"the adapter {files.name} does not fit {bundle.name}: "
                f"it takes {module} to be {list(found)}, and that is {list(shapes[name])}"
            )
        if ".linear_attn." in name and bundle.plan.has_tiled_heads:
            raise MisfitError(f"the adapter {files.name} changes {module}, whose heads GGUF has in another order")
        factors[name] = Factors(a.load(), b.load(), _scale(config, module, a.shape[0], files.name))
        if not (np.isfinite(factors[name].a).all() and np.isfinite(factors[name].b).all()):
            raise PipelinesError(f"the adapter {files.name} has values for {module} that are not finite")
    if not factors:
        raise MisfitError(f"the adapter {files.name} changes nothing that {bundle.name} runs")
    return factors


def _check_config(config: Mapping[str, Any], name: str) -> None:
    """A setting that is newer than this code is refused too, once it is switched on."""
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if key in _FOLLOWED or key in _WITHOUT_EFFECT:
            continue
        if value not in _ALLOWED.get(key, (None, False, [], {})):
            raise PipelinesError(f"the adapter {name} sets {key} = {value!r:.80}, which is not supported; {_MERGE}")


def _modules(files: AdapterFiles) -> dict[str, dict[str, Stored]]:
    """Each one's A and B."""
    if not (files.folder / ADAPTER_WEIGHTS).is_file():
        raise PipelinesError(
            f"the adapter {files.name} has no {ADAPTER_WEIGHTS}; if it is a .bin file, which takes torch to read, "
            "load it with peft, and save_pretrained() writes it as safetensors"
        )
    tensors = read_safetensors([files.folder / ADAPTER_WEIGHTS])
    modules: dict[str, dict[str, Stored]] = {}
    others = []
    for name, tensor in tensors.items():
        if _NOT_TEXT.search(name):
            continue
        if (parsed := _FACTOR.fullmatch(name)) and tensor.dtype and len(tensor.shape) == 2:
            modules.setdefault(parsed[1], {})[parsed[2]] = tensor
        else:
            others.append(name.removeprefix("base_model.model."))
    if others:
        raise PipelinesError(
            f"the adapter {files.name} has tensors that are not supported, since they are no factors of a "
            f"layer's matrix: {name_some(others)}; {_MERGE}"
        )
    for module, pair in modules.items():
        if len(pair) < 2 or pair["A"].shape[0] != pair["B"].shape[1]:
            raise PipelinesError(f"the adapter {files.name} is damaged: {module} needs an A and a B of one rank")
    return modules


def _check_unused(name: str, module: str, adapter: str, bundle: Bundle) -> None:
    sources = {source for recipe in bundle.weights.recipes.values() for source in recipe.spec.sources}
    if name in sources or name in bundle.plan.architecture.ties or ".experts" in name:
        raise PipelinesError(
            f"the adapter {adapter} changes {module}, but embeddings, heads and experts take no adapter; {_MERGE}"
        )
    if not WITHOUT_EFFECT.search(name) and name not in bundle.plan.architecture.spare(bundle.plan.config):
        raise MisfitError(f"the adapter {adapter} does not fit {bundle.name}, which has no matrix {module}")


def _scale(config: Mapping[str, Any], module: str, rank: int, adapter: str) -> float:
    """Also checks that the config describes these tensors: peft would leave out any that it does not."""
    try:
        is_described = _is_targeted(config, module) and rank == _for_module(config, "rank_pattern", "r", module)
        scale = _for_module(config, "alpha_pattern", "lora_alpha", module)
        scale /= math.sqrt(rank) if config.get("use_rslora") else rank
    except (TypeError, ZeroDivisionError, re.error) as error:
        raise PipelinesError(f"the {ADAPTER_CONFIG} of {adapter} is not valid: {error}") from error
    if not is_described:
        raise PipelinesError(
            f"the adapter {adapter} has factors of rank {rank} for {module}, which its {ADAPTER_CONFIG} does not "
            "call for; check r, target_modules, exclude_modules and layers_to_transform"
        )
    return float(scale)


def _for_module(config: Mapping[str, Any], patterns: str, usual: str, module: str) -> Any:
    by_pattern = config.get(patterns) or {}
    matching = (by_pattern[pattern] for pattern in by_pattern if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, config.get(usual, 8))


def _is_targeted(config: Mapping[str, Any], module: str) -> bool:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _names(config.get("exclude_modules") or (), module):
        return False
    if layers not in (None, []) and not (isinstance(targets, list) and module in targets):
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        if numbers.isdisjoint(layers if isinstance(layers, list) else [layers]):
            return False
    return targets in (None, "all-linear") or _names(targets, module)


def _names(chosen: Any, module: str) -> bool:
    """peft takes a regular expression, or a list of the ends of names."""
    if isinstance(chosen, str):
        return re.fullmatch(chosen, module) is not None
    return any(module == end or module.endswith(f".{end}") for end in chosen)
