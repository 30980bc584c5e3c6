"""Time that jumps from one event to the next, and processes that run on it."""

import asyncio
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000.0


class Clock:
    """It also stands in for the module `time`, as the running process sees it."""

    def __init__(self):
        self.now = 100.0
        self.running = None
        self.errors = []
        """What processes raised and nothing caught."""
        self._timers = []
        self._order = itertools.count()

    def monotonic(self):
        return self.now

    def thread_time(self):
        """Simulated work takes no time."""
        return 0.0

    def time(self):
        return EPOCH + self.now + self.running.skew

    def at(self, when, action, *args):
        heapq.heappush(self._timers, (when, next(self._order), action, args))

    def after(self, seconds, action, *args):
        self.at(self.now + seconds, action, *args)

    def run_for(self, seconds):
        until, timers = self.now + seconds, self._timers
        while timers and timers[0][0] <= until:
            self.now, _, action, args = heapq.heappop(timers)
            action(*args)
            if self.errors:
                raise self.errors[0]
        self.now = until


class _Handle:
    __slots__ = ("args", "callback")

    def __init__(self, callback, args):
        self.callback, self.args = callback, args

    def cancel(self):
        self.callback = None


class Process(asyncio.AbstractEventLoop):
    """An event loop of its own, so that it can be stopped or killed while the others go on."""

    def __init__(self, clock, name, skew=0.0):
        self.clock, self.name, self.skew = clock, name, skew
        self.alive = True
        self._ready = deque()
        self._missed = None  # while it is stopped
        self._tasks = []

    def start(self, work):
        """Run a coroutine. If it raises, the simulation fails."""
        task = self.create_task(work)
        task.add_done_callback(self._check)
        self.clock.after(0, self.run, _Handle(None, ()))
        return task

    def do(self, callback, *args):
        self.run(_Handle(callback, args))

    def run(self, handle):
        if self._missed is not None:
            self._missed.append(handle)
        elif self.alive and (handle.callback or self._ready):
            self._ready.append(handle)
            self._drain()

    @property
    def stopped(self):
        return self._missed is not None

    def stop(self):
        """As by SIGSTOP."""
        self._missed = self._missed or []

    def resume(self):
        missed, self._missed = self._missed or [], None
        for handle in missed:
            self.run(handle)

    def kill(self):
        """As by SIGKILL. Its tasks are unwound only to free them: the bus no longer hears it."""
        self.alive, self._missed = False, None
        self._drain()
        while tasks := [task for task in self._tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            self._drain()

    def _drain(self):
        ready, outer = self._ready, asyncio._get_running_loop()
        self.clock.running = self
        asyncio._set_running_loop(self)
        try:
            while ready:
                handle = ready.popleft()
                if handle.callback is not None:
                    handle.callback(*handle.args)
        finally:
            asyncio._set_running_loop(outer)

    def _check(self, task):
        if not task.cancelled() and (error := task.exception()) and self.alive:
            error.add_note(f"in the process {self.name}")
            self.clock.errors.append(error)

    # What asyncio asks of a loop

    def time(self):
        return self.clock.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Handle(callback, args))
        return handle

    def call_at(self, when, callback, *args, context=None):
        self.clock.at(max(when, self.clock.now), self.run, handle := _Handle(callback, args))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.clock.now + delay, callback, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        self._tasks.append(task := asyncio.Task(work, loop=self, **options))
        return task

    def run_in_executor(self, executor, function, *args):
        (done := self.create_future()).set_result(function(*args))
        return done

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if self.alive:
            self.clock.errors.append(context.get("exception") or RuntimeError(context["message"]))
