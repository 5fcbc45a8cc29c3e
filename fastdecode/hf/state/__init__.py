"""Translates between the rows of the engine and the padded columns and caches of transformers."""
