"""Finds, downloads and reads models as they are published: hub repositories, folders and GGUF files."""
