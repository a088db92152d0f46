"""Looks like one vLLM server to a stock trainer, and stands for the fleet. Private."""
