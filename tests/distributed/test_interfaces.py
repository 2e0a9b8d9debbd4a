"""The group that passes values beside NCCL's uses NCCL's network."""

import os
import sys
from datetime import timedelta
from unittest import mock

import pytest

from polytrain.distributed.network import interfaces

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("backend", "variables", "present", "expected"),
    [
        ("nccl", {}, "lo docker0 eth0 ib0", "ib0"),
        ("nccl", {}, "lo docker0 eth0", "eth0"),
        ("nccl", {}, "lo", None),
        ("nccl", {"NCCL_SOCKET_IFNAME": "bond,ens"}, "lo eth0 ens5 ib0", "ens5"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "=eth1"}, "eth10 eth1", "eth1"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "^lo,veth"}, "lo veth3 eth0", "eth0"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "^=eth1"}, "eth1 eth10", "eth10"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth0"}, "eth0 ib0", "eth0"),
        ("hccl", {"HCCL_SOCKET_IFNAME": "enp"}, "eth0 enp1", "enp1"),
        ("cpu:gloo,cuda:nccl", {}, "eth0", None),
    ],
)
def test_gloo_follows_the_rules_of_the_main_backend(backend, variables, present, expected, monkeypatch):
    monkeypatch.setattr(interfaces, "_with_address", present.split)
    with mock.patch.dict(os.environ, variables, clear=True):
        interfaces.choose_for_gloo(backend)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_choice_is_made_before_the_group_is(torch, monkeypatch):
    from polytrain_torch.strategies import process_group

    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "nccl")
    monkeypatch.setattr(torch.distributed, "new_group", lambda **options: os.environ.get("GLOO_SOCKET_IFNAME"))
    with mock.patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": "=absent,lo"}, clear=True):
        assert process_group._host_group(object(), timedelta(1)) == "lo"
