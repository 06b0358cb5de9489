"""From a checkpoint's tensors to the layouts that the kernels read."""
