"""The ingress's work: one rollout function, and the protocols that translate to it. Private."""
