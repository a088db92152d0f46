"""The types that several processes share. Private."""
