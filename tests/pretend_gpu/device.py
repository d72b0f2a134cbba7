"""What one process knows of its pretend cards."""

import os
import re
import traceback
from contextlib import contextmanager

import torch

OWN_FRAME = re.compile(r"/pretend_gpu/(?!test_)")


class Devices:
    def __init__(self, machine, violations):
        self.machine, self.kind, self.violations = machine, machine.kind, violations
        self.current = 0
        self.refuses_to_wait = False
        self._driver_pid = None
        self._is_initialized = False
        self._cards = None
        self._generators = {}

    def refuse(self, error):
        """Note it first, as the caller may catch it."""
        stack = [frame for frame in traceback.format_stack() if not OWN_FRAME.search(frame)]
        ours = [frame for frame in stack[:-2] if "/site-packages/" not in frame]
        with self.violations.open("a") as file:
            print(f"{error}\n{''.join(ours[-4:] + stack[-2:])}", file=file)
        raise error

    def cards(self):
        """Those that this process sees. Once the driver is loaded, they stay the same."""
        if self._cards is not None:
            return self._cards
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if self.kind != "cuda" or visible is None:
            return self.machine.cards
        return [self.machine.cards[int(number)] for number in visible.split(",") if number]

    def load_driver(self):
        """Merely asking whether CUDA is available does this. A fork then cannot use it."""
        if self._driver_pid is None:
            self._driver_pid, self._cards = os.getpid(), self.cards()

    def is_initialized(self):
        return self._is_initialized and self._driver_pid == os.getpid()

    def use(self, device=None):
        """The device with its index, from any of torch's ways to name it."""
        self.load_driver()
        if self._driver_pid != os.getpid():
            self.refuse(RuntimeError(f"{self.kind} cannot be used again in a forked process."))
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = self.current if index is None else index
        if index >= len(self.cards()):
            self.refuse(RuntimeError(f"There is no {self.kind}:{index}: invalid device ordinal."))
        self._is_initialized = True
        return torch.device(self.kind, index)

    def card(self, device=None):
        return self.cards()[self.use(device).index]

    def select(self, device):
        self.current = self.use(device).index

    def generator(self, index):
        """Each card has its own. Until it is seeded, no two processes draw the same."""
        if index not in self._generators:
            self._generators[index] = torch.Generator()
            self._generators[index].seed()
        return self._generators[index]

    @contextmanager
    def drawing(self, device):
        """The host's kernels draw from the card's generator meanwhile."""
        host, own = torch.default_generator, self.generator(device.index)
        before = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(before)
