"""The ops that run on a GPU as they do on the CPU, which is where they are tested.

Each op is a number of independent items, one to a GPU thread. No size is compiled in, so every layer of a model
calls the same few kernels.
"""
