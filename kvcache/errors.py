"""The error that this package raises for a fault in a user's file."""


class SnapshotError(ValueError):
    """A snapshot is damaged, or belongs to another model."""
