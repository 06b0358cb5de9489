"""Decoder-only models. `llama.py` is the one to read first."""
