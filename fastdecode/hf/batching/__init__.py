"""Continuous batching, through transformers' own interface."""
