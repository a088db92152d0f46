"""Durable policies. Private."""
