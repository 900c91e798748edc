"""Load a published model or adapter, and account for every tensor of it."""
