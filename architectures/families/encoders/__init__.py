"""Encoders, which embed, rerank and classify."""
