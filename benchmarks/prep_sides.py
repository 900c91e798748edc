"""One timed run of one tool, for prep.py: `prep_sides.py TOOL TOKENIZER WORKERS INPUT_FOLDER OUT_FOLDER`.

Each tool's function does its imports and loads its tokenizer (the start-up), and returns the work to time.
"""

import json
import os
import sys
import time
from itertools import chain
from pathlib import Path

BLOCK_SIZE = 512


def prep(name, workers, inputs, out):
    from data_prep.building.preparing import Preparation
    from data_prep.building.settings import Settings

    preparation = Preparation(inputs, name, out, Settings(block_size=BLOCK_SIZE))
    print(preparation.encoder.name, file=sys.stderr)  # which builds the back end: the rest of loading the tokenizer

    def work():
        counts = preparation.run().counts
        return counts["train"]["tokens"] + counts["validation"]["tokens"]

    return work


def recipe(name, workers, inputs, out):
    """The steps of transformers' language-modelling examples. What they leave on disk is their cache."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or load_dataset reports to a server inside the timed work
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {"batched": True, "num_proc": workers if workers > 1 else None}

    def group_texts(batch):
        streams = {key: list(chain.from_iterable(rows)) for key, rows in batch.items()}
        starts = range(0, len(streams["input_ids"]) - BLOCK_SIZE + 1, BLOCK_SIZE)
        return {key: [stream[start : start + BLOCK_SIZE] for start in starts] for key, stream in streams.items()}

    def work():
        files = sorted(map(str, inputs.iterdir()))
        texts = load_dataset("json", data_files=files, split="train", cache_dir=str(out))
        ids = texts.map(lambda batch: tokenizer(batch["text"]), remove_columns=texts.column_names, **options)
        return len(ids.map(group_texts, **options)) * BLOCK_SIZE

    return work


def datatrove(name, workers, inputs, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(name, "tokenizer.json")
    added = {token["content"] for token in json.loads(Path(file).read_bytes())["added_tokens"]}
    separator = next(token for token in ("[SEP]", "</s>", "<|endoftext|>") if token in added)
    steps = [JsonlReader(str(inputs)), DocumentTokenizer(str(out), file, eos_token=separator, shuffle_documents=False)]
    logs = str(out.with_name("logs"))
    executor = LocalPipelineExecutor(steps, tasks=workers, workers=workers, logging_dir=logs, start_method="fork")

    def work():
        executor.run()
        return sum(path.stat().st_size for path in out.glob("*.ds")) // 2

    return work


if __name__ == "__main__":
    tool, tokenizer_name, worker_count, input_folder, out_folder = sys.argv[1:]
    began = time.perf_counter()
    timed = globals()[tool](tokenizer_name, int(worker_count), Path(input_folder), Path(out_folder))
    ready = time.perf_counter()
    tokens = timed()
    print(json.dumps({"start_up": ready - began, "seconds": time.perf_counter() - ready, "tokens": tokens}))
