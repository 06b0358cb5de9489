"""What the routes share: the model, its worker and the settings."""

import time

import fastapi

from pipelines.engine.prompts import RequestBuilder
from pipelines.library.embedder import Embedder
from pipelines.library.embedding_model import EmbeddingModel
from pipelines.library.language_model import LanguageModel
from pipelines.serve.backends import Backend, Encoding, Generating
from pipelines.serve.fields import FieldRule
from pipelines.serve.metrics import Metrics
from pipelines.serve.preparation import Preparer
from pipelines.serve.responses import IGNORED_FIELDS, ApiError, add_notice
from pipelines.serve.schemas import ForModel
from pipelines.serve.settings import ServerSettings
from pipelines.serve.worker import Worker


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
        self.preparer = Preparer(self.worker, self.metrics)
        self._fields = FieldRule()

    def check_request(self, body: ForModel, http: fastapi.Request) -> None:
        self.check_name(body.model)
        add_notice(http.scope, IGNORED_FIELDS, self._fields.apply(body))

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
