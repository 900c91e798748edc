"""Text -> a tokenized corpus on disk -> blocks of ids."""

from data_prep.building.preparing import prepare
from data_prep.building.vocabulary import train_tokenizer
from data_prep.common.errors import UserError
from data_prep.corpus.reader import Corpus, open_corpus

__all__ = ["Corpus", "UserError", "open_corpus", "prepare", "train_tokenizer"]
