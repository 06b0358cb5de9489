"""Builds MAX graphs from a config, weights and KV parameters; never runs them. Internal."""
