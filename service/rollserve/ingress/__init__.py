"""One rollout's life in the process that takes calls, free of Ray and of any protocol. Private."""
