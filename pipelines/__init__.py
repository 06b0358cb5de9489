"""Runs language models as MAX graphs.

    import pipelines

    model = pipelines.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.generate("What is the capital of France?").text)

The names in `__all__` are the public API. Every submodule is internal.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from pipelines.version import __version__ as __version__

# MAX reads these when it is imported.
os.environ.setdefault("MODULAR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("MODULAR_CRASH_REPORTING_ENABLED", "0")

if TYPE_CHECKING:
    from pipelines.errors import PipelinesError
    from pipelines.library.embedding_model import EmbeddingModel
    from pipelines.library.language_model import LanguageModel, Stream
    from pipelines.library.loading import export, load
    from pipelines.library.sequence import ForwardResult, Sequence
    from pipelines.library.text_encoder import TextEncoder
    from pipelines.runtime.results import (
        Classification,
        Completion,
        Delta,
        Logprobs,
        Ranked,
        Score,
        Timing,
        ToolCall,
        Usage,
    )
    from pipelines.serve.ray.replicas import ray_application

_HOMES = {
    "errors": "PipelinesError",
    "library.embedding_model": "EmbeddingModel",
    "library.language_model": "LanguageModel Stream",
    "library.loading": "export load",
    "library.sequence": "ForwardResult Sequence",
    "library.text_encoder": "TextEncoder",
    "runtime.results": "Classification Completion Delta Logprobs Ranked Score Timing ToolCall Usage",
    "serve.ray.replicas": "ray_application",
}
__all__ = [
    "Classification",
    "Completion",
    "Delta",
    "EmbeddingModel",
    "ForwardResult",
    "LanguageModel",
    "Logprobs",
    "PipelinesError",
    "Ranked",
    "Score",
    "Sequence",
    "Stream",
    "TextEncoder",
    "Timing",
    "ToolCall",
    "Usage",
    "export",
    "load",
    "ray_application",
]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `import pipelines` costs nothing."""
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
