"""The fast paths around a stock model, and the check that they agree with it."""
