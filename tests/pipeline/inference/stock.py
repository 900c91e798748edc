"""Tiny stock models with sharp predictions, and plain transformers loops to compare with."""

import json
from functools import cache

import torch
import transformers

from tests.helpers import CORPUS, ENCODER, MODELS

SHAPES = MODELS | {
    "electra": ENCODER | {"embedding_size": 16},
    "mobilebert": ENCODER | {"embedding_size": 16, "intra_bottleneck_size": 16},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
CAUSAL = ("gpt2", "llama", "gemma2", "granite", "mixtral")
MASKED = ("bert", "roberta", "distilbert", "modernbert", "electra", "mobilebert")
POSITIONS = 48
TEXTS = ["1 2 3 4", "7", "5 6 7 8", "10 11 </s> <mask> 12", "1 2 3 4", "", "20 é 22"]
PAIRS = [(f"{n} {n + 1} {n + 2}", f"{n} {n + 7} {n + 2}" + " 5" * (n % 2)) for n in range(10, 21)]


@cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(CORPUS / "tokenizer")


def saved(folder, kind):
    """Returns the model."""
    head = "CausalLM" if kind in CAUSAL else "MaskedLM" if kind in MASKED else "Seq2SeqLM"
    settings = {"vocab_size": len(tokenizer()), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    settings |= {"decoder_start_token_id": 0} if kind == "t5" else {"max_position_embeddings": POSITIONS}
    config = transformers.AutoConfig.for_model(kind, **SHAPES[kind], **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1 and kind != "t5":  # or every token would be about as likely as any other, anywhere
            torch.nn.init.normal_(weight, std=0.1 if kind == "mobilebert" else 0.3)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def ids_of(text):
    return tokenizer()(text, add_special_tokens=False, split_special_tokens=True).input_ids


@torch.no_grad()
def plain_log_prob(model, text, window=POSITIONS):
    """One pass for each token."""
    ids = ids_of(text)
    total = 0.0
    for place, token in enumerate(ids):
        if model.can_generate():
            room = window - 1
            stop = next(stop for stop in range(room, len(ids) + 2 * room, room // 2) if stop > place)
            row = [2, *ids[max(0, min(stop, len(ids)) - room) : place]]
            logits = model(torch.tensor([row])).logits[0, -1]
        else:
            room = window - 2
            start = max(0, min(place - room // 2, len(ids) - room))
            row = [2, *ids[start:place], 4, *ids[place + 1 : start + room], 3]
            logits = model(torch.tensor([row])).logits[0, 1 + place - start]
        total += logits.log_softmax(-1)[token].item()
    return total


def plain_accuracy(model, window=POSITIONS):
    right = [plain_log_prob(model, good, window) > plain_log_prob(model, bad, window) for good, bad in PAIRS]
    return sum(right) / len(right)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_pairs(path):
    return write_lines(path, [{"sentence_good": good, "sentence_bad": bad} for good, bad in PAIRS])
