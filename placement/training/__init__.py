"""Training a symbol: Module, and what feeds, updates, measures and saves it."""
