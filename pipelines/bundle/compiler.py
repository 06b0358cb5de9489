"""Compiles a plan into a MEF, in a process of its own.

That gives the compiler's memory back, lets Ctrl-C end it, and keeps a pretended GPU out of the caller's process.
"""

import pickle
import signal
import subprocess
import sys
from pathlib import Path

from architectures.plan import GraphPlan
from pipelines.errors import PipelinesError
from pipelines.system.processor import cpu_target

_CHILD = """
import os, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from pipelines.bundle.compiler import compile_here
compile_here(*pickle.load(sys.stdin.buffer))
os._exit(0)  # A thread of MAX may still be freeing the graphs, and aborts if Python shuts down under it.
"""


def compile_plan(plan: GraphPlan, gpu_target: str | None, output: Path) -> None:
    job = pickle.dumps(sys.path) + pickle.dumps((plan, gpu_target, output))
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=job, capture_output=True, check=False)
    if child.returncode:
        ending = "\n".join(child.stderr.decode(errors="replace").splitlines()[-25:])
        killed = child.returncode == -signal.SIGKILL
        cause = "it was killed, perhaps for lack of memory" if killed else f"status {child.returncode}\n{ending}"
        raise PipelinesError(f"MAX could not compile the model: {cause}")


def compile_here(plan: GraphPlan, gpu_target: str | None, output: Path) -> None:
    from max import driver, engine

    from architectures.graphs import build_module

    if gpu_target:
        driver.set_virtual_device_api("hip" if gpu_target.startswith("gfx") else "cuda")
        driver.set_virtual_device_target_arch(gpu_target)
        driver.set_virtual_device_count(1)
    elif target := cpu_target():
        driver.set_virtual_cpu_target(target)
    session = engine.InferenceSession(devices=[driver.Accelerator() if gpu_target else driver.CPU()])
    session.compile(build_module(plan)).export_mef(output)
