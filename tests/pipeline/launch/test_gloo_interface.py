"""What gloo finds in the environment when the first group is made. No socket is opened."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from blocktrain import UserError
from pipeline.launch import rendezvous


@pytest.mark.parametrize(("own", "expected"), [({}, "ib1"), ({"GLOO_SOCKET_IFNAME": "lo"}, "lo")])
def test_gloo_is_given_nccls_interface_unless_the_user_chose_one(monkeypatch, own, expected):
    seen = []
    monkeypatch.setattr(rendezvous, "LOOPBACK", ())  # as on several nodes
    monkeypatch.setattr(rendezvous, "interface_for_gloo", lambda: "ib1")
    monkeypatch.setattr(rendezvous, "shared_store", lambda _: dist.HashStore())
    monkeypatch.setattr(rendezvous, "atexit", mock.Mock())
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: seen.append(os.environ.get("GLOO_SOCKET_IFNAME")))
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1"} | own, clear=True):
        rendezvous.join("nccl", timedelta(seconds=1))
    assert seen == [expected]


def test_a_process_without_a_gpu_does_not_wait_for_those_with_one(monkeypatch):
    store = dist.HashStore()
    store.set("backend", "nccl")
    monkeypatch.setattr(rendezvous, "shared_store", lambda _: store)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(UserError, match="Only some processes see a GPU"):
        rendezvous.join("gloo", timedelta(seconds=1))
