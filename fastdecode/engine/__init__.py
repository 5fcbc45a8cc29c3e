"""Prefill, the captured step and the token loop. It knows nothing of transformers. Private."""
