"""What the operating system offers: cores, memory, instructions and files. Knows nothing of models."""
