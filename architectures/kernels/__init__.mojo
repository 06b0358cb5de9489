"""The custom ops of the paged strategy.

Every output is summed in one fixed order, however the work is split, so a row's bits do not depend
on its neighbours or on the thread count. Kernels trust their inputs.
"""
