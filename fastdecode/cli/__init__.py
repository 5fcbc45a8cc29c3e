"""The `fastdecode` command."""
