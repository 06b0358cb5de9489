"""Takes a model's reply apart as it is written: its reasoning, its answer and its tool calls."""
