"""Planning within a memory limit: what is kept, computed again, or fetched again."""
