"""Runs a bundle's graphs: one `PipelineModel` subclass for each kind of model."""
