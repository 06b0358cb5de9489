"""What a family is written in: the specs of its layers, and the operations of its forward pass."""
