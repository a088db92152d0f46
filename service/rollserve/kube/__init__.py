"""Kubernetes: the only package that imports its client. Private."""
