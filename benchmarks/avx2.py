"""Holds the engines to AVX2 on a processor that has more. The processes that we start inherit the limit."""

import os

from benchmarks.c_library import c_library
from pipelines.system.processor import VARIABLE, allowed_features, processor

_LIMITS = {
    VARIABLE: "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def limit_to_avx2() -> None:
    os.environ |= _LIMITS


def limited_to_avx2() -> bool:
    return os.environ.get(VARIABLE) == "avx2"


def hide_beyond_avx2() -> None:
    """Comes before ONNX Runtime or OpenVINO is imported. Their float32 matmul, MLAS, heeds no setting."""
    if allowed_features() != processor()[1] and c_library("avx2").hide_beyond_avx2():
        print("CPUID cannot be trapped here, so ONNX Runtime and OpenVINO are not held to AVX2.", flush=True)


def has_bfloat16() -> bool:
    return "avx512_bf16" in processor()[1] and not limited_to_avx2()
