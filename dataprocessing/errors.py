"""The error that this package raises for a fault in a user's input."""


class InputError(ValueError):
    """A text, a conversation or an input file cannot be used as it is."""
