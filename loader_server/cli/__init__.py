"""The `loader-server` command."""
