"""Rows, their scheduler, and the passes that advance them. It knows nothing of transformers. Private."""
