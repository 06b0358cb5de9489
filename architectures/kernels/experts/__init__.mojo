"""Mixtures of experts, on the matmul's tiles."""
