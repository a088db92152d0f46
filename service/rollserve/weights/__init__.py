"""Formats and checks of adapters, full weights and the base model's files. Private."""
