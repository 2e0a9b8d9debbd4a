import pytest

from polytrain import Device


@pytest.fixture
def graph_device(gpu, torch, monkeypatch):
    """A real or simulated GPU, and the list that each replay of a graph adds to."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    return Device(gpu, tf32=False, tune=False), replays
