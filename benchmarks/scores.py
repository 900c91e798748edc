"""`pretrain score`: its speed beside plain transformers loops, and its accuracy on BLiMP.

    python -m benchmarks.scores speed PAIRS [--model NAME] [--pairs N]
    python -m benchmarks.scores blimp PAIRS [--model NAME ...]

PAIRS is a JSON Lines file of BLiMP's records. Both loops run the stock model in fp32 and inference mode, in this
process and so with the same threads and allocator. One takes a forward pass for each masked token. The other, which
is the quickest that stays plain, takes one for each text, with all its masked copies as the batch. Time runs from the
texts to their scores, without loading the model.
"""

import argparse
import json
import math
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median
from timeit import timeit

import numpy as np
import torch

from benchmarks.peers import DEVICE
from benchmarks.results import report
from pipeline import cli
from pipeline.config import ModelConfig
from pipeline.inference.trained_model import load_trained
from pipeline.model.likelihood import TextScorer

FIELDS = ("sentence_good", "sentence_bad")
BERT = "google-bert/bert-base-cased"
GPT2 = "openai-community/gpt2"
TURNS = 3


def pass_per_token(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
    total = 0.0
    for place in range(1, ids.shape[1] - 1):
        masked = ids.clone()
        masked[0, place] = tokenizer.mask_token_id
        total += model(masked).logits[0, place].log_softmax(-1)[ids[0, place]].item()
    return total


def pass_per_text(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids[0].to(model.device)
    places = torch.arange(1, len(ids) - 1)
    copies = ids.repeat(len(places), 1)
    copies[places - 1, places] = tokenizer.mask_token_id
    return model(copies).logits[places - 1, places].log_softmax(-1)[places - 1, ids[places]].double().sum().item()


def causal_pass_per_text(model, tokenizer, text):
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(text).input_ids], device=model.device)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).double().sum().item()


LOOPS = {
    pass_per_token: "a pass for each masked token",
    pass_per_text: "a pass for each text, with its masked copies as the batch",
    causal_pass_per_text: "a pass for each text",
}


@torch.inference_mode()
def speed(path, name, count):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    texts = [records[number * len(records) // count][field] for number in range(count) for field in FIELDS]
    trained = load_trained(ModelConfig(name=name), DEVICE)
    scorer = TextScorer(trained.spec)

    def ours(texts):
        return scorer.log_probs(trained.model, [scorer.encode(text) for text in texts], trained.batch_tokens).tolist()

    def looped(loop):
        return lambda texts: [loop(trained.model, trained.spec.tokenizer, text) for text in texts]

    loops = [causal_pass_per_text] if scorer.is_causal else [pass_per_text, pass_per_token]
    tokens = sum(len(scorer.encode(text)) for text in texts)
    print(f"{name}: {len(texts)} texts, {tokens} tokens, {torch.get_num_threads()} threads")
    sides = {"pretrain score": ours, **{LOOPS[loop]: looped(loop) for loop in loops}}
    scores = {label: side(texts) for label, side in sides.items()}  # also the warm-up
    turns = [{label: timeit(partial(side, texts), number=1) for label, side in sides.items()} for _ in range(TURNS)]
    seconds = {label: median(turn[label] for turn in turns) for label in sides}
    rows = [
        {
            "Side": f"{name.rpartition('/')[2]}, {label}",
            "Tokens/s": f"{tokens / seconds[label]:.1f}",
            "Its time over ours": f"{seconds[label] / seconds['pretrain score']:.2f}x",
            "Largest difference": f"{np.abs(np.subtract(scores[label], scores['pretrain score'])).max():.1e}",
        }
        for label in sides
    ]
    report("scores", rows)


def blimp(path, name):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "scores.jsonl")
        cli.main(["score", name, str(path), "--pairs", *FIELDS, "--out", str(out)])
        pairs = [json.loads(line) for line in out.read_text().splitlines()]
    right = fmean(pair["right"] for pair in pairs)
    row = {"Model": name.rpartition("/")[2], "Pairs right": f"{right:.1%}"}
    for side in ("good", "bad"):
        mean = sum(pair[side]["log_prob"] for pair in pairs) / sum(pair[side]["tokens"] for pair in pairs)
        row[f"Perplexity of the {side} sentences"] = f"{math.exp(-mean):.1f}"
    report("blimp", [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "blimp"])
    parser.add_argument("path", type=Path, metavar="PAIRS")
    parser.add_argument("--model", action="append", metavar="NAME")
    parser.add_argument("--pairs", type=int, default=12, metavar="N", help="speed: how many, spread over the file")
    options = parser.parse_args()
    if options.part == "speed":
        for name in options.model or [BERT]:
            speed(options.path, name, options.pairs)
    else:
        for name in options.model or [GPT2, BERT]:
            blimp(options.path, name)


if __name__ == "__main__":
    main()
