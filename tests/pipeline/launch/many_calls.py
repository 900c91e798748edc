"""A script for torchrun's workers: calls in a row, with objects that could not be sent to them."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

from pipeline import UserError
from tests.helpers import StopAt, command, flags, run, tiny

if __name__ == "__main__":
    assert not run("run", hooks=[StopAt(2)], train__processes=2).finished
    assert run("run", train__timeout_minutes=7).finished
    assert len(dist.distributed_c10d._world.pg_map) == 1  # the runs' own groups are gone
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    assert timeout.total_seconds() == 7 * 60
    with pytest.raises(UserError, match="processes is 3, but the launcher has started 2"):
        run("other", train__processes=3)
    assert command("eval", *flags(tiny("run")), "--json") == 0
    assert command("plan", *flags(tiny("planned"))) == 0
    print(json.dumps({"rank": dist.get_rank()}), file=sys.stderr)
