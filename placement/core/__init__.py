"""What every layer shares: contexts, scopes, options and errors."""
