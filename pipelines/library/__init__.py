"""The objects behind the public Python API. Import them from `pipelines`."""
