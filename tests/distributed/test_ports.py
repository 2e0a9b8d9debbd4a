import socket
import sys

import pytest

from polytrain.distributed.network import loopback, ports


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other rules for TIME_WAIT")
def test_reserved_ports_go_only_to_a_server_that_asks_for_them():
    first = ports.reserve(2)
    for port in (first, first + 1):
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind((loopback.ADDRESS, port))
        with ports.listen(loopback.ADDRESS, port) as server:
            assert server.getsockname()[1] == port


def test_port_whose_neighbour_is_taken_is_passed_over(monkeypatch):
    pair, bind = ports.reserve(2), socket.socket.bind
    offers = [pair]

    def offering(probe, address):
        if address[1] == 0 and offers:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            address = address[0], offers.pop()
        bind(probe, address)

    with ports.listen(loopback.ADDRESS, pair + 1):
        monkeypatch.setattr(socket.socket, "bind", offering)
        assert ports.reserve(2) != pair and not offers
