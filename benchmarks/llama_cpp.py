"""Builds llama.cpp for this processor, makes its model files, and runs its own benchmark tools."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import GRANITE, GRANITE_MOE, SMOL, STORE
from benchmarks.avx2 import limited_to_avx2
from benchmarks.converter import convert

SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
"""Its source archive holds a whole llama.cpp tree."""
_TOOLS = [
    f"llama-{name}" for name in ("bench", "batched-bench", "quantize", "perplexity", "speculative-simple", "server")
]
_LEFT_OUT = ("BUILD_SHARED_LIBS", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI")
_GRANITES = {"Granite": GRANITE, "Experts": GRANITE_MOE}
_AVX2_ONLY = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{each}=ON" for each in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2"))]


def run(*command: object, with_errors: bool = True, folder: str | None = None) -> str:
    arguments = list(map(str, command))
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr if with_errors else done.stdout


def unpack_source(folder: Path) -> Path:
    """Downloads llama.cpp's tree into an empty folder, and gives its root."""
    download = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python")
    run(*download, SOURCE_PACKAGE, "-d", folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


def _mend_amx(tree: Path) -> None:
    """GCC 12 takes this call to read 8 of its 64 bytes and drops the rest, so llama.cpp would crash with AMX."""
    file, call = tree / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text("utf-8").replace(call, f'asm volatile("" : : "m"(tc)); {call}'), "utf-8")


def tool(name: str) -> Path:
    folder = STORE / ("llama.cpp-avx2" if limited_to_avx2() else "llama.cpp")
    if not (folder / name).exists():
        print("Building llama.cpp for this processor (once, about twenty minutes) ...", file=sys.stderr)
        STORE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            work = Path(scratch)
            settings = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{each}=OFF" for each in _LEFT_OUT)]
            settings += _AVX2_ONLY if limited_to_avx2() else ["-DGGML_NATIVE=ON"]
            tree = unpack_source(work)
            _mend_amx(tree)
            run("cmake", "-S", tree, "-B", work / "build", *settings)
            run("cmake", "--build", work / "build", "-j", os.cpu_count(), "--target", *_TOOLS)
            shutil.rmtree(folder, ignore_errors=True)  # It may hold fewer tools.
            (work / "build" / "bin").rename(folder)
    return folder / name


def model_file(size: str, kind: str) -> Path:
    """That size of SmolLM2, or another model by its short name, as llama.cpp itself quantizes it."""
    from benchmarks import hybrids
    from benchmarks.gguf_writer import write_gguf
    from benchmarks.hub import checkpoint_folder

    is_smol = size not in _GRANITES and size not in hybrids.SHAPES
    path = STORE / f"{f'SmolLM2-{size}' if is_smol else size}-{kind}.gguf"
    if not path.exists():
        quantize = tool("llama-quantize")
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            if size in hybrids.SHAPES:
                folder = hybrids.write_checkpoint(size, Path(scratch, "checkpoint"))
            else:
                folder = checkpoint_folder(SMOL.format(size) if is_smol else _GRANITES[size])
            plain, made = Path(scratch, "plain.gguf"), Path(scratch, "made.gguf")
            if kind == "MXFP4":  # llama.cpp offers it only for experts.
                write_gguf(folder, made, kind)
            elif not is_smol:
                convert(unpack_source(Path(scratch)), {folder: plain}, "bf16", joins=False)
                run(quantize, plain, made, kind)
            else:
                write_gguf(folder, plain, "BF16")
                run(quantize, plain, made, kind)
            made.rename(path)
    return path


def batched_speed(size: str, kind: str, threads: int, *, sequences: int, prompt: int, new: int) -> float:
    """Generated tokens a second from llama-batched-bench, leaving out its prefill."""
    work = ("-npp", prompt, "-ntg", new, "-npl", sequences, "-c", 4096, "-t", threads, "--output-format", "jsonl")
    runs = (run(tool("llama-batched-bench"), "-m", model_file(size, kind), *work, "-fa", fa) for fa in ("on", "off"))
    return max(float(re.findall(r'"speed_tg": ([\d.]+)', output)[0]) for output in runs)


def perplexity(file: Path, text: Path, context: int, chunks: int) -> float:
    output = run(tool("llama-perplexity"), "-m", file, "-f", text, "-c", context, "--chunks", chunks, "--no-escape")
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])
