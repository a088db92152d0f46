"""Types and rules, free of Ray, vLLM and sockets. Private."""
