"""Instantiates a few matmuls, so that their instructions can be read for any processor."""

from kernels.matmul.driver import Matmul
from kernels.matmul.jobs import run_matmul
from kernels.threads.pool import ThreadPool


@export
def tiles(matmul: Int, threads: Int) abi("C"):
    var pool = Pointer[ThreadPool, MutUntrackedOrigin](unsafe_from_address=threads)[]
    comptime for weight_type in ["bfloat16", "q4_k", "iq4_nl"]:
        run_matmul(Pointer[Matmul[weight_type], MutUntrackedOrigin](unsafe_from_address=matmul)[], pool)
