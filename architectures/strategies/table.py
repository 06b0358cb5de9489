"""The strategies, by the names that users and bundles know them under."""

from architectures.strategies.base import Strategy
from architectures.strategies.padded.strategy import PaddedStrategy
from architectures.strategies.paged.strategy import PagedStrategy

STRATEGIES: dict[str, Strategy] = {strategy.name: strategy for strategy in (PagedStrategy(), PaddedStrategy())}


def usual_strategy(device: str) -> Strategy:
    """The first that runs on the device."""
    return next(strategy for strategy in STRATEGIES.values() if device in strategy.devices)
