"""From inputs to a corpus, and to a tokenizer: the steps of `prep`."""
