"""The `continuous` strategy: ragged batches, packed weights and a paged cache, on our kernels."""
