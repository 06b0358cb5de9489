"""The ways in which a batch and its cache can be laid out for a graph. Each lives in one folder."""
