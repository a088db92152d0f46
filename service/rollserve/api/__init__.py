"""The protocols, and keys. Private."""
