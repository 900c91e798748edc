"""Pretraining: the `Task` that trains a language model on corpora."""
