"""What the routes share: the model, its worker and the settings."""

import logging
import time
import traceback

from pipelines.engine.prompts import RequestBuilder
from pipelines.errors import OptionError, PipelinesError
from pipelines.library.embedder import Embedder
from pipelines.library.embedding_model import EmbeddingModel
from pipelines.library.language_model import LanguageModel
from pipelines.serve.backends import Backend, Encoding, Generating
from pipelines.serve.metrics import Metrics
from pipelines.serve.responses import ApiError
from pipelines.serve.settings import ServerSettings
from pipelines.serve.worker import Worker

_PARAMETERS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "json_schema": "response_format"}
_log = logging.getLogger("pipelines")


class Service:
    def __init__(self, loaded: LanguageModel | EmbeddingModel, settings: ServerSettings) -> None:
        self.settings = settings
        self.name = settings.model_name
        self.started = int(time.time())
        self.model = loaded._model
        self.metrics = Metrics()
        self._loaded = loaded
        backend: Backend
        if isinstance(loaded, LanguageModel):
            backend = Generating(loaded._driver.engine, self.metrics)
        else:
            backend = Encoding(loaded._embedder, self.metrics)
        self.worker = Worker(backend, self.metrics, settings.max_queue)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has {self.name!r}, not {name!r}", param="model", code="model_not_found")

    @property
    def builder(self) -> RequestBuilder:
        if not isinstance(self._loaded, LanguageModel):
            raise ApiError(400, f"{self.name} is an encoder and does not generate; use /v1/embeddings or /v1/rerank")
        return self._loaded._builder

    @property
    def embedder(self) -> Embedder:
        if not isinstance(self._loaded, EmbeddingModel):
            raise ApiError(400, f"{self.name} generates text, and neither embeds nor reranks; use /v1/completions")
        return self._loaded._embedder


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError):
        name = _PARAMETERS.get(error.option, error.option)
        return ApiError(400, f"{name} {error.problem}", param=name)
    if isinstance(error, PipelinesError):
        return ApiError(400, str(error))
    # The error's own message may quote a prompt.
    _log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "the request failed inside the server")
