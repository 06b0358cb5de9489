"""What surrounds every route: access, limits, errors and the log."""
