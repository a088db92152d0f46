"""The dialects of OpenAI and vLLM, translated to the one rollout function. Private."""
