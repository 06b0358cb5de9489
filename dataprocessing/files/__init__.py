"""Users' input files, as people really save them."""
