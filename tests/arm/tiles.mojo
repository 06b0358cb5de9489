"""Instantiates a few matmuls, so that their instructions can be read for any processor."""

from kernels.common import BytePtr
from kernels.matmul import Matmul


@export
def tiles(address: Int, staged: BytePtr, rows: Int) abi("C"):
    comptime for weight_type in ["bfloat16", "q8_0", "q4_0", "q4_k", "iq4_nl"]:
        ref matmul = Pointer[Matmul[weight_type], MutUntrackedOrigin](unsafe_from_address=address)[]
        matmul.multiply_run(staged, 0, rows, 0, rows, 0)
