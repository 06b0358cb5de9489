"""The layers that some models bring for guessing ahead."""
