"""What the fork server holds, so that no process of a test has to import it."""

import os
from importlib import import_module

from pipeline.system.imports import claim_process, importing

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
claim_process()
with importing():
    for module in ("pipeline.training.lifecycle", "tests.helpers", "tests.pipeline.launch.real", "deepspeed"):
        import_module(module)
    for model in ("bert", "gpt2", "llama", "t5"):
        import_module(f"transformers.models.{model}.modeling_{model}")
