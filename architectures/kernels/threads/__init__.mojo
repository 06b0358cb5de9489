"""The thread pool, and how an op shares its work."""
