"""The symbolic front end."""
