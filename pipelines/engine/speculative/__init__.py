"""Speculative decoding: cheap guesses at the next tokens, which the model checks in one pass."""
