"""The registry's logic, free of Ray. Private."""
