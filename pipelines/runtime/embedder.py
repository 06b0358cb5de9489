"""A hosted model that embeds, reranks or classifies, and does not generate."""

from collections.abc import Callable

from pipelines.bundle.resolve import Bundle
from pipelines.engine.pooling import PoolingEngine
from pipelines.models.base import Allowance
from pipelines.models.pooling import PoolingModel
from pipelines.options import LoadOptions
from pipelines.runtime.hosted import HostedModel


class HostedEmbedder(HostedModel):
    model: PoolingModel

    def __init__(
        self, bundle: Bundle, options: LoadOptions, allowance: Allowance, wake_host: Callable[[], None]
    ) -> None:
        self.model = PoolingModel(bundle, options, allowance)
        super().__init__(wake_host)

    def _new_engine(self) -> PoolingEngine:
        return PoolingEngine(self.model)
