"""Text -> a tokenized corpus on disk -> blocks of ids."""

from data_prep.corpus import Corpus, open_corpus
from data_prep.errors import UserError
from data_prep.preparing import prepare
from data_prep.vocabulary import train_tokenizer

__all__ = ["Corpus", "UserError", "open_corpus", "prepare", "train_tokenizer"]
