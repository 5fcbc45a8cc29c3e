"""The only code that knows the `generate()` and `Cache` protocols of transformers. Private."""
