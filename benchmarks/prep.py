"""`prep` beside the `datasets.map` recipe and datatrove, each in a fresh process on the same JSON Lines file.

    python -m benchmarks.prep corpus.jsonl --datatrove-python ../datatrove/bin/python
    python -m benchmarks.prep corpus.jsonl --scale 10

datatrove needs an environment of its own: `pip install datatrove orjson regex "tokenizers<1"`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.results import CORES, report

TOKENIZERS = [
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
]


def write_inputs(corpus, folder, copies=1):
    """A file per core, since datatrove gives each worker whole files."""
    folder.mkdir()
    lines = corpus.read_bytes().splitlines(keepends=True)
    for index in range(CORES):
        with (folder / f"{index}.jsonl").open("wb") as file:
            for _ in range(copies):
                file.writelines(lines[index::CORES])
    return folder


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run(python, tool, tokenizer, workers, inputs, *flags):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        out = Path(scratch) / "out"
        command = [python, Path(__file__).with_name("prep_sides.py"), tool, tokenizer, str(workers), inputs, out]
        process = psutil.Popen([*command, *flags], stdout=log, stderr=log)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if workers > 1:  # proportional sizes, so that pages shared by forked workers count once
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
            time.sleep(0.5)
        log.seek(0)
        if ended[1]:
            sys.exit(f"{tool} failed:\n{log.read()[-3000:]}")
        result = json.loads([line for line in log if line.startswith('{"start_up"')][-1])
        return result | {
            "tool": f"{tool}, {workers} workers" if workers > 1 else tool,
            "mb_per_s": folder_bytes(inputs) / 1e6 / result["seconds"],
            "peak_mb": max(peak, ended[2].ru_maxrss * 1024) / 1e6,
            "bytes_per_token": folder_bytes(out) / max(1, result["tokens"]),
        }


def median_prep(tokenizer, inputs, repeats, tool="prep", *flags):
    results = [run(sys.executable, tool, tokenizer, 1, inputs, *flags) for _ in range(repeats)]
    return sorted(results, key=lambda result: result["seconds"])[repeats // 2]


def show(result):
    print(
        "  {tool:<22} {mb_per_s:6.1f} MB/s  work {seconds:6.2f} s  start-up {start_up:4.1f} s  "
        "peak {peak_mb:5.0f} MB  {tokens:>11,} tokens  {bytes_per_token:5.3f} bytes a token".format(**result),
        flush=True,
    )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field")
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    parser.add_argument("--datatrove-python", help="the Python of an environment with datatrove")
    parser.add_argument("--scale", type=int, help="instead of the peers, run prep on this many copies of the corpus")
    parser.add_argument("--repeats", type=int, default=3, help="runs of prep, of which the median is shown")
    parser.add_argument(
        "--workers", type=int, nargs="+", default=sorted({1, CORES}), help="for each peer, of which the best counts"
    )
    options = parser.parse_args()
    peers = {"recipe": sys.executable} | ({"datatrove": options.datatrove_python} if options.datatrove_python else {})
    with tempfile.TemporaryDirectory() as scratch:
        inputs = write_inputs(options.corpus, Path(scratch) / "once")
        larger = options.scale and write_inputs(options.corpus, Path(scratch) / "larger", options.scale)
        for tokenizer in options.tokenizers:
            print(f"{tokenizer}, {folder_bytes(inputs) / 1e6:.1f} MB, {CORES} cores")
            ours = show(median_prep(tokenizer, inputs, options.repeats))
            row = {"Tokenizer": tokenizer.rpartition("/")[2], "MB/s": f"{ours['mb_per_s']:.1f}"}
            if larger:
                scaled = show(median_prep(tokenizer, larger, options.repeats))
                growth = {"Time": "seconds", "Peak memory": "peak_mb"}
                row |= {
                    f"{name}, {options.scale} copies": f"{scaled[key] / ours[key]:.2f}x" for name, key in growth.items()
                }
                report("prep-scale", [row])
                continue
            row |= {"Peak MB": f"{ours['peak_mb']:.0f}", "Bytes a token": f"{ours['bytes_per_token']:.3f}"}
            for tool, python in peers.items():
                results = [show(run(python, tool, tokenizer, workers, inputs)) for workers in options.workers]
                work = min(result["seconds"] for result in results) / ours["seconds"]
                whole = min(r["seconds"] + r["start_up"] for r in results) / (ours["seconds"] + ours["start_up"])
                row[f"Against {tool}; with start-up"] = f"{work:.1f}x; {whole:.1f}x"
            report("prep", [row])


if __name__ == "__main__":
    main()
