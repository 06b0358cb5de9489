"""Runs a command over the rows of a file, and resumes it after an interruption."""
