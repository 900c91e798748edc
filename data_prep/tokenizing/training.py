"""A tokenizer of our own design, from nothing but text. No kind folds case or strips marks."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from data_prep.common.errors import UserError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

KINDS = ("bpe", "wordpiece", "unigram")
STYLES = ("encoder", "decoder", "t5")
MAX_SENTINELS = 100
MIN_VOCAB_SIZE = {"bpe": 300, "wordpiece": 50, "unigram": 50}
# GPT-2's pattern, but a combining mark stays with its letter: otherwise no Hindi or Thai word could be one token.
_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


def train(texts: list[str], vocab_size: int, kind: str, style: str) -> "PreTrainedTokenizerBase":
    """Train a transformers tokenizer of at most `vocab_size` ids, special tokens included."""
    if vocab_size < MIN_VOCAB_SIZE[kind]:
        raise UserError(f"--vocab-size {vocab_size} is too small: {kind} needs at least {MIN_VOCAB_SIZE[kind]}.")
    from tokenizers import AddedToken, processors
    from transformers import PreTrainedTokenizerFast

    names = "[PAD] [UNK] [CLS] [SEP] [MASK]" if kind == "wordpiece" else "<pad> <unk> <s> </s> <mask>"
    pad, unk, cls, sep, mask = names.split()
    sentinels = [f"<extra_id_{number}>" for number in range(min(MAX_SENTINELS, vocab_size // 10))]
    special = [pad, unk, cls, sep, mask, *sentinels]
    pattern = re.compile("|".join(map(re.escape, special)))
    # Broken up, or a special token's string could be learnt as an ordinary token.
    texts = [pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text) for text in texts]
    tokenizer = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram}[kind](texts, vocab_size, special)
    # The mask stands for a token with its leading space, so it must swallow the space typed before it.
    mask_token = AddedToken(mask, lstrip=kind != "wordpiece", special=True, normalized=False)
    tokenizer.add_special_tokens([mask_token])
    templates = {"encoder": (f"{cls} $A {sep}", f"{cls} $A {sep} $B {sep}"), "t5": (f"$A {sep}", f"$A {sep} $B {sep}")}
    single, pair = templates.get(style, ("$A", "$A $B"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[(token, tokenizer.token_to_id(token)) for token in (cls, sep)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        unk_token=unk,
        cls_token=cls,
        bos_token=cls,
        sep_token=sep,
        eos_token=sep,
        mask_token=mask_token,
        extra_special_tokens=sentinels,
        model_input_names=["input_ids", "attention_mask"],
    )


def _bpe(texts: list[str], vocab_size: int, special: list[str]) -> "Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _wordpiece(texts: list[str], vocab_size: int, special: list[str]) -> "Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.WordPiece(unk_token=special[1]))
    cleaning = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), cleaning])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    alphabet = (vocab_size - len(special)) // 2  # a character may take two ids: at the start of a word, and inside
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size, special_tokens=special, limit_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _unigram(texts: list[str], vocab_size: int, special: list[str]) -> "Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    # The trainer keeps every character it sees, whatever size it was asked for, so the rarest are taken out first.
    characters = Counter[str]()
    for text in texts:
        characters.update(tokenizer.normalizer.normalize_str(text) if not text.isascii() else text)
    rare = characters.most_common()[(vocab_size - len(special)) * 3 // 4 :]
    if rare:
        pattern = Regex("[" + "".join(f"\\x{{{ord(character):x}}}" for character, _ in rare) + "]")
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Replace(pattern, " ")])
    trainer = trainers.UnigramTrainer(
        vocab_size=vocab_size, special_tokens=special, unk_token=special[1], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer
