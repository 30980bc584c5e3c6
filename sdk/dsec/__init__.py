"""Sandboxes for training and evaluating LLM agents."""
