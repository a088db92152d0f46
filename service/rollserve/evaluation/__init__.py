"""Batch evaluation: a file of prompts in, a file of samples out. Private."""
