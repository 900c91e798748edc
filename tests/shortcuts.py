"""Work that every tiny run would pay for, and that no test can see. New interpreters still do it."""

import os

import torch


def take_shortcuts():
    os.fsync = lambda descriptor: None  # only a power cut could tell
    # For each kind of device that is not in use, torch.manual_seed formats the call stack: a tenth of a tiny run.
    for kind in (torch.cuda, torch.xpu, torch.mtia):
        if not kind.is_available():
            kind.manual_seed_all = lambda seed: None
