"""How each weight type is stored, read and multiplied."""
