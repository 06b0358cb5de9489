"""The `pipelines` command, one file a subcommand. Heavy imports wait until one runs, so that `--help` is quick."""
