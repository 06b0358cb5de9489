"""The key-value cache. It knows token ids, pages and slots, not requests. Internal."""
