"""What a command wants of a model, and why a model cannot do it."""

from typing import Literal

from pipelines.errors import PipelinesError

Use = Literal["generate", "embed", "classify"]


def check_use(name: str, use: Use | None, *, generates: bool, pools: bool, classifies: bool) -> None:
    if use == "generate" and not generates:
        raise PipelinesError(f"{name} is an encoder; use `pipelines embed` or `pipelines classify`")
    if use in ("embed", "classify") and not pools:
        raise PipelinesError(f"{name} generates text; this command needs an encoder")
    if use == "classify" and not classifies:
        raise PipelinesError(f"{name} has no sequence classification head, so it cannot classify")
