"""The route that Prometheus scrapes. `serve/metrics.py` has the metrics."""

import fastapi
import prometheus_client
from starlette.responses import PlainTextResponse, Response

from pipelines.serve.service import service_of

router = fastapi.APIRouter()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: fastapi.Request) -> Response:
    """Prometheus text."""
    text = prometheus_client.generate_latest(service_of(http).metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
