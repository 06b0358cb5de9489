"""The two sets of kernels that implement a family's forward pass: the CPU's, and portable ones for a GPU."""
