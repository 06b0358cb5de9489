"""The custom ops of the padded strategy. The same code runs on a GPU and on the CPU, which is where it is tested.

Each op is a number of independent items, one to a GPU thread. No size is compiled in, so every layer of a model
calls the same few kernels. Kernels trust their inputs.
"""
