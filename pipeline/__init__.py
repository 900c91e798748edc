"""Pretrain Hugging Face models on corpora made by `data_prep`."""

from data_prep.errors import UserError
from pipeline.api import pretrain

__all__ = ["UserError", "pretrain"]
