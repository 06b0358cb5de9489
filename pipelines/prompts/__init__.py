"""Turns a user's prompt and options into a checked request for the engine. Safe on any thread."""
