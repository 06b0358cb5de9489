"""Builds, stores and opens bundles: a model's weights, compiled graphs and tokenizer in one folder."""
