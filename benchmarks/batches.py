"""Tokens a second from a step's number to its micro-batches, on one thread, with the checks for damage.

    python -m benchmarks.batches CORPUS [CORPUS ...]

Several corpora make a mixture. Their tokenizer needs a mask token, and for `span` sentinels.
Time is the thread's CPU time, so that other work on the machine counts for little.
"""

import argparse
import statistics
import time

from benchmarks.results import report
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.data.batches import Layout
from pipeline.data.order import EXTENT_TOKENS, Segment
from pipeline.pretraining.task import pretraining_task

# The kind of model, and the settings of the objective and data sections.
CASES = {
    "mlm": ("bert", {}, {}),
    "whole-word": ("bert", {"whole_word": True}, {}),
    "mlm-isolated": ("bert", {}, {"isolate_documents": True}),
    "causal": ("gpt2", {}, {}),
    "causal-isolated": ("gpt2", {}, {"isolate_documents": True}),
    "span": ("t5", {}, {}),
}
TURN_TOKENS = 2**20


def task_of(case, corpora, block_size):
    kind, objective, data = CASES[case]
    data = data | {"sources": [{"path": path} for path in corpora], "block_size": block_size}
    return pretraining_task(
        load_config(PretrainConfig, {"model": {"type": kind}, "objective": objective, "data": data})
    )


def rates(task, size, turns):
    """Tokens a second in each turn. A step is one micro-batch, and no step is made twice."""
    source = task.phases[0].make_source(Segment(size, task.phases[0].weights))
    layout = Layout(size, 0, 1, task.model.family.shifts_labels)
    step_tokens = size * source.block_size
    steps = max(1, TURN_TOKENS // step_tokens)
    for turn in range(turns):
        start = time.thread_time()
        for step in range(turn * steps + 1, (turn + 1) * steps + 1):
            list(layout.micro_batches(source.rows(step), step))
        yield steps * step_tokens / (time.thread_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 256], help="micro-batch sizes")
    parser.add_argument("--block-size", type=int, default=512)
    parser.add_argument("--turns", type=int, default=7, help="of about a million tokens each")
    parser.add_argument("--label", help="what is special about these corpora, for the table")
    options = parser.parse_args()
    for case in options.cases:
        task = task_of(case, options.corpora, options.block_size)
        blocks = sum(map(len, task.phases[0].source.blocks.values()))
        print(f"{case}: {blocks:,} blocks, {blocks * options.block_size // EXTENT_TOKENS} extents")
        row = {"Objective": f"`{case}`" + (f", {options.label}" if options.label else "")}
        for size in options.sizes:
            found = sorted(rate / 1e6 for rate in rates(task, size, options.turns))
            row[f"Micro-batch of {size}"] = f"{statistics.median(found):.1f} ({found[0]:.1f} to {found[-1]:.1f})"
        report("batches", [row])


if __name__ == "__main__":
    main()
