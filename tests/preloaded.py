"""What the fork server holds, so that no process of a test has to import it."""

import os
from importlib import import_module

from pipeline.system.imports import claim_process, importing

MODULES = (
    "pipeline.training.lifecycle",
    "pipeline.engines.deepspeed",
    "pipeline.engines.fsdp",
    "tests.helpers",
    "tests.pipeline.launch.real",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # DeepSpeed's first engine imports it, and with it Inductor
    *(f"transformers.models.{model}.modeling_{model}" for model in ("bert", "gpt2", "llama", "t5")),
)

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
claim_process()
with importing():
    for module in MODULES:
        import_module(module)
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")  # 1,400 patterns
    import_module("tests.shortcuts").take_shortcuts()
