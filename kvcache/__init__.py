"""The key-value cache. It knows token ids and pages, not requests. Internal."""
