"""Models whose decoder attends to an encoded source."""
