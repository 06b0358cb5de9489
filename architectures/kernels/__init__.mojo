"""The custom ops of the tuned path.

Every output is summed in one fixed order, and work is split across outputs only, so a row's bits
do not depend on its neighbours or on the thread count. Kernels trust their inputs.
"""
