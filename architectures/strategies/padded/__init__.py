"""The `naive` strategy: padded batches on portable ops, which run on a GPU as they do on the CPU."""
