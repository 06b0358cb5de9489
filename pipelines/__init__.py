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
    from pipelines.errors import PipelinesError as PipelinesError
    from pipelines.library.embedding_model import EmbeddingModel as EmbeddingModel
    from pipelines.library.language_model import LanguageModel as LanguageModel
    from pipelines.library.language_model import Stream as Stream
    from pipelines.library.loading import export as export
    from pipelines.library.loading import load as load
    from pipelines.library.sequence import ForwardResult as ForwardResult
    from pipelines.library.sequence import Sequence as Sequence
    from pipelines.library.text_encoder import TextEncoder as TextEncoder
    from pipelines.runtime.results import Classification as Classification
    from pipelines.runtime.results import Completion as Completion
    from pipelines.runtime.results import Delta as Delta
    from pipelines.runtime.results import Logprobs as Logprobs
    from pipelines.runtime.results import Ranked as Ranked
    from pipelines.runtime.results import Score as Score
    from pipelines.runtime.results import Timing as Timing
    from pipelines.runtime.results import ToolCall as ToolCall
    from pipelines.runtime.results import Usage as Usage
    from pipelines.serve.ray.replicas import ray_application as ray_application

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
__all__ = sorted(name for names in _HOMES.values() for name in names.split())


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `import pipelines` costs nothing."""
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
