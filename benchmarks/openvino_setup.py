"""What comes before each use of OpenVINO."""

import importlib.util

from benchmarks.avx2 import hide_beyond_avx2, limited_to_avx2
from benchmarks.workloads import THREADS


def openvino_settings() -> dict[str, object]:
    """Call this before importing OpenVINO, which would report the import if its telemetry were installed."""
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("uninstall openvino-telemetry first, as `make bench` does")
    hide_beyond_avx2()
    return {"INFERENCE_NUM_THREADS": THREADS} | ({"INFERENCE_PRECISION_HINT": "f32"} if limited_to_avx2() else {})
