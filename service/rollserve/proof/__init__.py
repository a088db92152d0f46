"""The self-check: a replica holds its engine against transformers before it serves."""
