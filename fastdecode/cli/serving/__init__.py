"""`transformers serve`'s application on our continuous batching. It needs the extra `serve`."""
