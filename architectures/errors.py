"""The error that this package raises for a fault in a model's files."""


class CheckpointError(ValueError):
    """A checkpoint is damaged or asks for something that is not supported."""
