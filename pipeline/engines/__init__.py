"""Ways to share a model among processes, behind the one interface in `base`."""

from pipeline.engines.base import Engine
from pipeline.engines.replicated import Replicated


def engine_class(strategy: str) -> type[Engine]:
    if strategy == "fsdp":
        from pipeline.engines.fsdp import Fsdp

        return Fsdp
    if strategy == "deepspeed":
        from pipeline.engines.deepspeed import DeepSpeed

        return DeepSpeed
    return Replicated
