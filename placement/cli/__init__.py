"""The `placement` command."""
