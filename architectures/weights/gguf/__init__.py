"""Reads a GGUF file's config and tensors, under the names that the hub's checkpoints use."""
