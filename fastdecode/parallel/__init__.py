"""Tensor parallelism: the ranks that share a model, and how the model is split among them. Private."""
