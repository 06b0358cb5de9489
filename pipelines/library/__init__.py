"""The public Python API: it checks a caller's arguments, and hands the work to the runtime."""
