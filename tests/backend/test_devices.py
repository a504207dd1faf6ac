"""Choosing and sharing GPUs, and running out of their memory, on pretended ones."""

import os
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from dipy_nlc import NLCIVIMModel, trace_gradient_table
from dipy_nlc.backend import devices, plan
from dipy_nlc.backend.devices import CPU, DeviceWarning, choose_device
from dipy_nlc.backend.plan import Plan, plan_for, run_planned
from dipy_nlc.study import workers
from dipy_nlc.study.workers import open_workers

GB = 2**30


@pytest.fixture
def cards(monkeypatch):
    """Return a list of each GPU's fault, or None; each has 16 GB free."""
    faults = []
    for name, pretended in {
        "device_count": lambda: len(faults),
        "is_initialized": lambda: False,
        "mem_get_info": lambda _: (16 * GB, 16 * GB),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, pretended)
    monkeypatch.setattr(devices, "_fault", lambda card: faults[card.index])
    monkeypatch.setattr(devices, "_seat", devices._Seat())
    return faults


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda:99", "not available"), ("gpu", "device must be")]
)
def test_an_absent_device_is_refused(device, cause):
    with pytest.raises(ValueError, match=cause):
        NLCIVIMModel(trace_gradient_table(np.linspace(0, 1000, 12)), device=device)


def test_the_test_of_a_card_reports_what_pytorch_says(monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with...")

    assert devices._fault(CPU) is None
    monkeypatch.setattr(torch, "ones", fail)
    assert devices._fault(CPU).endswith("no kernel image is available)")


def test_auto_passes_over_a_card_that_cannot_compute(cards):
    assert choose_device("auto") == CPU
    cards.append("it is too old")
    with pytest.warns(DeviceWarning, match="CPU, as it is too old"):
        assert choose_device("auto") == CPU
    with pytest.raises(ValueError, match="too old"):
        choose_device("cuda")
    cards.append(None)
    assert choose_device("auto") == torch.device("cuda:1")


def test_workers_spread_over_the_cards_and_share_their_memory(cards):
    cards += [None, None]
    alone, taken = Plan.of(choose_device("auto")), []
    for number in range(8):
        devices.take_seat(number, 8)
        taken.append(choose_device("cuda").index)
        assert choose_device("cuda:1").index == 1
    assert taken == [0, 1] * 4
    assert Plan.of(choose_device("auto")).batch == alone.batch // 4


def test_each_worker_has_a_seat_of_its_own(tmp_path):
    def seat(name):
        import time

        from dipy_nlc.backend.devices import _seat

        (tmp_path / name).touch()
        while len(list(tmp_path.iterdir())) < _seat.workers:
            time.sleep(0.05)
        return _seat.number, _seat.workers

    with open_workers(2, None) as run:
        seats = {outcome.value for _, outcome in run(seat, {"a": "a", "b": "b"})}
    assert seats in ({(0, 2), (1, 2)}, {(0, 1)})  # the second, with a single core


def test_a_new_worker_takes_the_seat_that_was_left(cards):
    seats = SimpleQueue()
    seats.put([os.getpid(), 2**22 + 1, os.getpid()])  # no process has that number
    workers._sit_down(seats)
    assert (devices._seat.number, devices._seat.workers) == (1, 3)


def test_batches_are_halved_until_they_fit(cards, monkeypatch):
    cards.append(None)
    monkeypatch.setattr(plan.gc, "collect", lambda: None)
    tried = []

    def work(device, most):
        tried.append(plan_for(device))
        if device != CPU and tried[-1].batch > most:
            raise torch.cuda.OutOfMemoryError
        return device.type

    assert run_planned(lambda device: work(device, 2**20), "auto") == "cuda"
    assert [x.batch for x in tried] == [2**22, 2**21, 2**20]
    assert tried[-1].portion == tried[0].portion // 4
    with pytest.warns(DeviceWarning, match="too little free memory"):
        assert run_planned(lambda device: work(device, 0), "auto") == "cpu"
    with pytest.raises(MemoryError, match="cuda:0 has too little"):
        run_planned(lambda device: work(device, 0), "cuda")
    assert plan._current.get() is None
