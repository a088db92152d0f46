"""The published gRPC schema, and its translation to core types. Private."""
