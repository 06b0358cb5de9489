"""Text and arrays: everything between a user's input and a model's, without MAX. Internal."""
