"""Protocols that spell a conversation as typed blocks. Each only translates, to the chat route's terms and back."""
