"""How much memory there is for a model."""

from pipelines.errors import PipelinesError
from pipelines.system import cgroups


def available_memory(gpu: int | None = None) -> int:
    """With a GPU, what both it and the host have."""
    import psutil

    own = psutil.Process().memory_info().rss
    limits = [psutil.virtual_memory().available, *(limit - max(used, own) for limit, used in cgroups.memory_limits())]
    if gpu is not None:
        from max import driver

        statistics = driver.Accelerator(gpu).stats
        limits.append(statistics["free_memory"] or statistics["total_memory"])  # Zero stands for unknown.
    return int(min(limits))


def check_weights_fit(model: str, size: int, available: int) -> None:
    if size > available:
        raise PipelinesError(
            f"the weights of {model} need {human_size(size)} of memory, but {human_size(available)} "
            "is available; try --quantization-encoding q8_0 or q4_0, or a smaller GGUF file"
        )


def human_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
