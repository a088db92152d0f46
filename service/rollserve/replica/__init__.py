"""One engine's work, free of Ray and vLLM. Private."""
