"""The `naive` strategy: padded batches, float32 weights and a contiguous cache, on stock MAX ops."""
