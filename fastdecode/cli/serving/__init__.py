"""An OpenAI-compatible server on our continuous batching. It needs the extra `serve`."""
