"""Holds the engines to AVX2 on a processor that has more. The processes that we start inherit the limit."""

import os

from pipelines.system.processor import VARIABLE, processor

_LIMITS = {
    VARIABLE: "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
"""ONNX Runtime has no such setting."""


def limit_to_avx2() -> None:
    os.environ |= _LIMITS


def limited_to_avx2() -> bool:
    return os.environ.get(VARIABLE) == "avx2"


def has_bfloat16() -> bool:
    return "avx512_bf16" in processor()[1] and not limited_to_avx2()
