"""Simulated time. Threads are greenlets that take turns, so a history always runs the same way."""

import heapq
import itertools

import greenlet

from dask_vmprovider._support.clock import Clock, Instant

EPOCH = 1_800_000_000.0
TIMER_SLACK = 2.5
"""Timers fire this late, as on a busy computer. It also keeps a history's steps few."""


class Kernel:
    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._order = itertools.count()

    def later(self, seconds, action):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action))

    def run(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action = heapq.heappop(self._queue)
            action()
        self.now = end

    def run_until(self, condition, seconds, step=2):
        end = self.now + seconds
        while not condition():
            if self.now >= end:
                return False
            self.run(step)
        return True


class Condition:
    """Greenlets are never interrupted, so it needs no lock."""

    def __init__(self):
        self.waiters = []

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass

    def notify_all(self):
        waiters, self.waiters = self.waiters, []
        for wake in waiters:
            wake()


class Computer(Clock):
    """One process's clock and threads. It can sleep, and it can be killed."""

    def __init__(self, kernel):
        self.is_asleep = False
        self.is_dead = False
        self._kernel = kernel
        self._slept = 0.0
        self._threads = []
        self._held = []

    def now(self):
        return Instant(EPOCH + self._kernel.now, self._kernel.now - self._slept)

    def condition(self):
        return Condition()

    def start_thread(self, call, name=None):
        self._threads = [each for each in self._threads if not each.dead]
        self._threads.append(thread := greenlet.greenlet(call, parent=_main()))
        self._kernel.later(0, lambda: self._resume(thread))

    def sleep(self, seconds):
        self.wait(Condition(), seconds)

    def wait(self, condition, seconds):
        self.block(condition, max(seconds, TIMER_SLACK) if seconds else 0)

    def run_within(self, seconds, call):
        done, outcome = Condition(), []

        def run():
            try:
                outcome.append((call(), None))
            except Exception as error:
                outcome.append((None, error))
            done.notify_all()

        self.start_thread(run)
        self.block_until(done, lambda: outcome, seconds)
        if not outcome:
            raise TimeoutError
        result, error = outcome[0]
        if error:
            raise error
        return result

    def block(self, condition, seconds):
        if self.is_dead:
            raise greenlet.GreenletExit
        waiting = [greenlet.getcurrent()]

        def wake():
            if waiting:
                thread = waiting.pop()
                self._kernel.later(0, lambda: self._resume(thread))

        condition.waiters.append(wake)
        self._kernel.later(seconds, wake)
        _main().switch()

    def block_until(self, condition, is_done, seconds):
        end = self.now().monotonic + seconds
        while not is_done() and (left := end - self.now().monotonic) > 1e-6:
            self.block(condition, left)

    def suspend(self, seconds, stops_clock):
        """A closed laptop stops the monotonic clock, and a frozen process does not."""

        def wake():
            self.is_asleep, held, self._held = False, self._held, []
            self._slept += seconds * stops_clock
            for thread in held:
                self._resume(thread)

        self.is_asleep = True
        self._kernel.later(seconds, wake)

    def kill(self):
        self.is_dead = True
        for thread in self._threads:
            thread.throw()

    def _resume(self, thread):
        if self.is_asleep:
            self._held.append(thread)
        elif not self.is_dead:
            thread.switch()


def _main():
    thread = greenlet.getcurrent()
    return thread.parent or thread
