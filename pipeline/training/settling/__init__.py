"""Decide each `auto`: the precision, the fast paths, and the micro-batch that fits in memory."""
