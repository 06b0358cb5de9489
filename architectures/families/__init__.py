"""One file a family: its config, its weights, its layers' state and its forward pass."""
