"""The HTTP server. `protocols/` has its routes, and `exchange.py` takes their requests to the models."""
