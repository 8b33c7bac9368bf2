"""The pretend device has the rules that the other tests count on."""

import pytest
import torch


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def test_it_refuses_mixed_devices_but_takes_a_host_scalar(gpu):
    values = torch.ones(3, device="cuda")
    assert (values * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.sum().item(),
        lambda values: values.cpu(),
        lambda values: values[values > 0],
        lambda values: torch.tensor([1.0], device=values.device),
        lambda values: values.copy_(torch.ones(3)),
    ],
)
def test_it_refuses_reads_and_copies_during_a_capture(pretend, wait):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"):
        captured(lambda: wait(values))


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(gpu):
    total, term, factors = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), [2]
    graph = captured(lambda: total.add_(term * factors[0]))
    assert total.item() == 0
    factors[0] = 100
    graph.replay()
    term.fill_(5)
    graph.replay()
    assert total.item() == 12


def test_a_replay_fails_on_freed_memory(pretend):
    total, terms = torch.zeros(1, device="cuda"), [torch.ones(1, device="cuda")]
    graph = captured(lambda: total.add_(terms[0]))
    graph.replay()
    terms.clear()
    with pytest.raises(RuntimeError, match="freed memory"):
        graph.replay()


def test_a_graph_keeps_its_memory_from_eager_work(pretend):
    pretend.memory.capacity = 6000

    def step():
        torch.ones(1024, device="cuda")

    graph = captured(step)
    assert pretend.memory.used == 4096
    with pytest.raises(torch.OutOfMemoryError):
        step()
    del graph
    step()
    assert (pretend.memory.used, pretend.memory.peak) == (0, 4096)
