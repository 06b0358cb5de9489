"""JSON schemas: what one allows, and whether a value fits it."""
