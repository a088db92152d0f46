"""What runs on the GPU. Private."""
