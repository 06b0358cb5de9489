"""The layers that model files are written in, on our kernels or on stock MAX ops."""
