"""Text -> ids: load a tokenizer, and encode with the fastest back end that agrees with it."""
