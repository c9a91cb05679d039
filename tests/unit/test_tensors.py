"""How a loaded model's call waits: for PyTorch before it, and for the device after it."""

from types import SimpleNamespace

import pytest

from specmgr.devices.runtime import wait_for_fence
from specmgr.devices.tensors import TorchStream


class Torch:
    """Stands in for PyTorch on a GPU, and records the streams that are made and waited for."""

    def __init__(self):
        self.current, self.made, self.waited = None, [], []
        self._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: self.current)
        self.cuda = SimpleNamespace(
            is_initialized=lambda: self.current is not None, current_stream=self._make
        )

    def _make(self, ordinal):
        self.made.append(handle := self.current)
        return SimpleNamespace(synchronize=lambda: self.waited.append((ordinal, handle)))


class Fence:
    """Answers each poll with the next of `answers`, and counts the times that a thread sleeps on it."""

    def __init__(self, *answers):
        self.answers, self.sleeps = list(answers), 0

    def wait(self, timeout=None):
        if timeout is None:
            self.sleeps += 1
            return True
        answer = self.answers.pop(0) if self.answers else False
        if answer is KeyboardInterrupt:
            raise KeyboardInterrupt
        return answer


def test_each_call_waits_for_the_stream_that_is_current_then():
    torch, stream = Torch(), TorchStream(1)
    for torch.current in (None, 0, 0, 7, 7, 0):
        stream.wait(torch)
    assert torch.waited == [(1, 0), (1, 0), (1, 7), (1, 7), (1, 0)]
    assert torch.made == [0, 7, 0]


def test_a_short_call_is_polled_for_and_a_long_one_is_slept_through():
    wait_for_fence(short := Fence(False, False, True), poll_s=60)
    wait_for_fence(long := Fence(), poll_s=0.001)
    assert (short.answers, short.sleeps, long.sleeps) == ([], 0, 1)


def test_an_interrupted_call_still_ends_after_the_device():
    with pytest.raises(KeyboardInterrupt):
        wait_for_fence(fence := Fence(False, KeyboardInterrupt), poll_s=60)
    assert fence.sleeps == 1
