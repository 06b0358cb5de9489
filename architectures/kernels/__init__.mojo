"""The custom ops. Those in `portable/` run on any device, and all others on the CPU.

On the CPU every output is summed in one fixed order, however the work is split, so a row's bits do not depend
on its neighbours or on the thread count. Kernels trust their inputs.
"""
