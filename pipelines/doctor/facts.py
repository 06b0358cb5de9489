"""What the machine offers, and what we use of it."""

import platform
import shutil

import psutil
from max import driver

from pipelines.bundle.cache import cache_root
from pipelines.system import cgroups, cores
from pipelines.system.memory import available_memory, human_size
from pipelines.system.processor import VARIABLE, allowed_features, cpu_target, processor_fact
from pipelines.version import __version__

_TILES = (
    ({"avx512_vnni"}, "AVX-512 with VNNI"),
    ({"avx512f"}, "AVX-512"),
    ({"avx2", "avx_vnni"}, "AVX2 with VNNI"),
    ({"avx2"}, "AVX2"),
    ({"asimd", "i8mm"}, "NEON with dot products and i8mm"),
    ({"asimddp"}, "NEON with dot products"),
    ({"asimd"}, "NEON without dot products, so quantized models are slow"),
    ({"sse2"}, "SSE, which is slow"),
)
"""What the kernels make of a processor's features; the first row that fits counts."""


def facts() -> dict[str, str]:
    python = f"Python {platform.python_version()}"
    return {
        "Versions": f"max-pipelines {__version__}, MAX {driver.__version__}, {python}",
        "System": f"{platform.system()} {platform.release()} on {platform.machine()}",
        "Processor": processor_fact("model name", "CPU part") or cores.sysctl("machdep.cpu.brand_string"),
        "Instructions": _instructions(),
        "Cores": _cores(),
        "Threads": f"{cores.usual_threads()} by default; --threads allows up to {cores.most_threads()}",
        "Memory": _memory(),
        "Cache": _cache(),
        "GPU": _gpus(),
    }


def _instructions() -> str:
    features = allowed_features()
    used = next((name for needed, name in _TILES if needed <= features), "those that MAX finds")
    return f"{used}, as {VARIABLE} asks" if cpu_target() else used


def _cores() -> str:
    found = f"{len(cores.physical_cores())} physical and {len(cores.logical_cores())} logical for this process"
    limits = cgroups.cpu_limits()
    return f"{found}; its control group allows {min(limits):g}" if limits else found


def _memory() -> str:
    total = psutil.virtual_memory().total
    found = f"{human_size(available_memory())} available of {human_size(total)}"
    limit = min((limit for limit, _ in cgroups.memory_limits()), default=total)
    return f"{found}; the control group allows {human_size(limit)}" if limit < total else found


def _cache() -> str:
    root = cache_root()
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    return f"{root}, with {human_size(shutil.disk_usage(nearest).free)} free"


def _gpus() -> str:
    gpus = [driver.Accelerator(number) for number in range(driver.accelerator_count())]
    described = [
        f"gpu:{number} is {gpu.model_name} ({gpu.architecture_name}), with {human_size(gpu.stats['free_memory'])} free"
        for number, gpu in enumerate(gpus)
    ]
    return "; ".join([*described, "used only with --devices"]) if gpus else "MAX finds none"
