"""Launchers can start something other than what the config asks for, without a word. Refuse that."""

import os

from data_prep.errors import UserError
from pipeline.config import TrainConfig
from pipeline.launch.ranks import STARTED_BY, own_place, was_launched

ACCELERATE_ENGINES = ("fsdp", "deepspeed", "megatron_lm", "parallelism_config")


def check_processes(config: TrainConfig, gpus: int) -> None:
    env, here = os.environ, own_place().local_count
    if not was_launched() and int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise UserError("mpirun is not supported. Use --train.processes, torchrun, accelerate launch or srun.")
    if not was_launched() and config.processes == "auto" and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= env.keys():
        raise UserError(
            "accelerate launch was asked for several processes, but has started one. "
            "Give it --multi_gpu (also on CPUs), or leave it out and use --train.processes."
        )
    if config.processes not in ("auto", here):
        raise UserError(
            f"train.processes is {config.processes}, but the launcher has started {here} on this machine. "
            "Make them equal, or set train.processes=auto."
        )
    if 0 < gpus < here and env.get(STARTED_BY) != "srun":  # srun may show each task its own GPU only
        raise UserError(f"{here} processes need a GPU each, but this machine shows {gpus}. Start fewer processes.")


def check_accelerate(config: TrainConfig) -> None:
    """`accelerate launch` passes on its own choice of engine in variables."""
    for engine in ACCELERATE_ENGINES:
        # Taken away, or transformers may load the weights in rank 0 alone.
        is_asked = os.environ.pop(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true"
        if is_asked and engine != config.strategy:
            raise UserError(
                f"accelerate launch is set up for {engine}, but train.strategy is {config.strategy}. "
                "Choose the engine with train.strategy, and give accelerate launch a plain --multi_gpu."
            )
