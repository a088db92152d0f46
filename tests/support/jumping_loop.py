"""An event loop in pretended time."""

import asyncio


class JumpingLoop(asyncio.SelectorEventLoop):
    """Its clock jumps over every wait."""

    def __init__(self):
        self.now = 0.0
        super().__init__()
        select = self._selector.select

        def jump(seconds):
            self.now += seconds
            return select(0)

        self._selector.select = jump

    def time(self):
        return self.now
