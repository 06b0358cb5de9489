"""Runs llama.cpp's own converter, in a process of its own. The tests use it too."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TINY_VOCABULARY = 1000


def convert(tree: Path, files: Mapping[Path, Path], kind: str = "f32", *, joins: bool = True, flag: str = "") -> None:
    """`tree` is llama.cpp's source. `files` maps checkpoint folders to the GGUF files to write.

    Unless it `joins` them, a delta net's projections stay apart, as ik_llama.cpp needs them. A `flag` goes to the
    converter.
    """
    paths = [path for pair in files.items() for path in pair]
    command: list[str | Path] = [sys.executable, "-P", __file__, tree, kind, str(joins), flag, *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the converter failed:\n{done.stderr[-2000:]}")


def _convert_here(tree: str, kind: str, joins: str, flag: str, *paths: str) -> None:
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel
    from conversion.qwen import Qwen3_5TextModel

    read_config, name_tokenizer = ModelBase.load_hparams, TextModel.get_vocab_base_pre

    def config_as_published(folder: Path, is_mistral_format: bool) -> dict[str, Any]:
        """Our transformers renames some settings, and the converter looks for the older names."""
        return read_config(folder, is_mistral_format) | json.loads((folder / "config.json").read_bytes())

    def tokenizer_name(model: Any, tokenizer: Any) -> str:
        """It knows a byte-level tokenizer by a hash, so it has to be told about the tests' tiny one."""
        return "gpt-2" if len(tokenizer) < _TINY_VOCABULARY else name_tokenizer(model, tokenizer)

    ModelBase.load_hparams = staticmethod(config_as_published)
    TextModel.get_vocab_base_pre = tokenizer_name
    if joins == "False":
        Qwen3_5TextModel._SHARED_INPUT_MERGES = ()  # noqa: SLF001
    for folder, file in zip(paths[::2], paths[1::2], strict=True):
        sys.argv = ["convert", folder, "--outfile", file, "--outtype", kind, *flag.split()]
        config = json.loads(Path(folder, "config.json").read_bytes())
        if config["model_type"].startswith("qwen3_5") and not config.get("mtp_num_hidden_layers"):
            sys.argv.append("--no-mtp")  # It takes layers that guess ahead for granted.
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _convert_here(*sys.argv[1:])
