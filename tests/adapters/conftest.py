import pytest

from polytrain import Device


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, torch, monkeypatch):
    """A device with CUDA graphs, and the list that each replay adds to."""
    if request.param == "stand-in":
        from polytrain_torch.accelerators import CPU
        from tests.adapters.stand_ins import graphs

        monkeypatch.setattr(CPU, "graphs", graphs)
        monkeypatch.setattr(graphs, "replays", [])
        return "cpu", graphs.replays
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    return Device("cuda", tf32=False, tune=False), replays
