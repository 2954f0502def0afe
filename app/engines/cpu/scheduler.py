"""The native scheduler: one call runs all tasks of a plan, and helper threads join the large ones.

`run(pool, arrays)` takes a Python tuple of NumPy arrays, the regions. The first is the task table:
the task count and the bytes of scratch per thread, then for each task its kernel's address, its
units, its grain (0 to run it alone), its number of arguments, and those arguments.

A shared task's units are dealt out as one range per thread. A thread takes shrinking pieces from
the front of its own range, then single grains from the back of the others. The caller waits only
for pieces that were taken, so a helper that is asleep or descheduled never holds up a task.
"""

from app.engines.cpu.emit.frame import WORKSPACE_REGION
from app.engines.cpu.emit.function import VOID, Function, Module, Variable
from app.engines.cpu.emit.values import I32, I64, POINTER, Integer, Type, Value
from app.engines.cpu.target import Target
from app.system import FUTEX_CALL, FUTEX_WAIT, FUTEX_WAKE

LINE = 16
"""Words. Fields that different threads write lie this far apart."""

# The words of the pool
THREAD_COUNT, STOPPED = 0, 1
_RUNS, _OWNED = LINE, LINE + 1
_KERNEL, _REGIONS, _ARGUMENTS, _SCRATCH, _SCRATCH_STRIDE, _GRAIN = range(2 * LINE, 2 * LINE + 6)
_DONE = 3 * LINE
_WAKEUPS, _SLEEPERS = 4 * LINE, 4 * LINE + 1
RANGES = 5 * LINE
"""One line for each thread: the next unit in the low half, the end in the high half."""

WORKSPACE_HEADER = 64
"""Bytes before the first thread's scratch."""

_SPIN_DURING_RUN_NS, _SPIN_AFTER_RUN_NS = 2_000_000, 60_000
_PATIENT_SPINS = 30_000
_MONOTONIC_CLOCK = 1

# Where CPython keeps a tuple's items and NumPy an array's data pointer
_TUPLE_ITEMS, _ARRAY_DATA, _TUPLE_LENGTH = (
    tuple.__basicsize__,
    object.__basicsize__,
    object.__basicsize__,
)


class _Pool:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self._target, self._base = function, target, function.parameters[0]

    def word(self, number: Integer) -> Value:
        return self._base.offset(number, "i64")

    def read(self, number: Integer) -> Value:
        return self.function.emit(I64, f"load atomic i64, {self.word(number)} seq_cst, align 8")

    def write(self, number: Integer, value: Integer, order: str = "release") -> None:
        self.function.do(
            f"store atomic {self.function.integer(value)}, {self.word(number)} {order}, align 8"
        )

    def add(self, number: int, amount: Integer) -> Value:
        return self.function.emit(
            I64, f"atomicrmw add {self.word(number)}, {self.function.integer(amount)} seq_cst"
        )

    def exchange(self, number: Integer, old: Integer, new: Integer) -> Value:
        """Whether the word was `old`, and so is now `new`."""
        before, after = self.function.integer(old), self.function.integer(new)
        pair = self.function.emit(
            Type("{i64, i1}"), f"cmpxchg {self.word(number)}, {before}, {after} seq_cst seq_cst"
        )
        return self.function.emit(Type("i1"), f"extractvalue {pair}, 1")

    def futex(self, operation: int, value: Integer) -> None:
        call = FUTEX_CALL[self._target.triple.partition("-")[0]]
        number, kind, amount, forever = map(self.function.integer, (call, operation, value, 0))
        self.function.call(
            I64, "syscall", number, self.word(_WAKEUPS), kind, amount, forever, signature="i64, ..."
        )

    def wake(self) -> None:
        self.add(_WAKEUPS, 1)
        self.futex(FUTEX_WAKE, 2**31 - 1)

    def pause(self) -> None:
        if self._target.is_x86:
            self.function.call(VOID, "llvm.x86.sse2.pause")
        else:
            self.function.call(VOID, "llvm.aarch64.hint", self.function.constant(I32, 1))

    def now(self) -> Value:
        time = self.function.allocate(I64, 2)
        self.function.call(
            I32, "clock_gettime", self.function.constant(I32, _MONOTONIC_CLOCK), time
        )
        return time.load(I64) * 10**9 + time.offset(1, "i64").load(I64)

    def scratch(self, thread: Value) -> Value:
        return self.word(_SCRATCH).load(POINTER).offset(thread * self.read(_SCRATCH_STRIDE), "i8")

    def work(self, thread: Integer) -> Value:
        return self.function.call(I64, "work", self._base, self.function.integer(thread))


def scheduler_module(target: Target) -> Module:
    module = Module()
    _work(_Pool(module.function("work", (POINTER, I64), I64), target))
    _run(_Pool(module.function("run", (POINTER, POINTER), I64), target))
    _help(_Pool(module.function("help", (POINTER, I64)), target))
    stop = _Pool(module.function("stop", (POINTER,)), target)
    stop.write(STOPPED, 1, "seq_cst")
    stop.wake()
    return module


def _work(pool: _Pool) -> None:
    """Run pieces of the shared task until none is left. Returns how many units that was."""
    function, thread = pool.function, pool.function.parameters[1]
    threads, done = pool.read(THREAD_COUNT), Variable(function.integer(0))
    with function.loop(threads) as distance, function.repeat() as leave_if:
        place = (thread + distance) % threads * LINE + RANGES
        span = pool.read(place)
        first, end = span & 0xFFFFFFFF, span >> 32
        leave_if(first >= end)
        # The grain may be another task's by now. It only sets a size: the exchange is what claims.
        grain, own = pool.read(_GRAIN), distance.equals(0)
        count = (
            own.select((end - first) >> 2, (end - first) >> 3).at_least(grain).at_most(end - first)
        )
        with function.when(
            pool.exchange(place, span, own.select(span + count, span - (count << 32)))
        ):
            start = own.select(first, end - count)
            kernel, regions, arguments = (
                pool.word(n).load(POINTER) for n in (_KERNEL, _REGIONS, _ARGUMENTS)
            )
            function.call(
                VOID, kernel, regions, arguments, start, start + count, pool.scratch(thread)
            )
            pool.add(_DONE, count)
            done.value += count
    function.finish(done.value)


def _run(pool: _Pool) -> None:
    """Returns 0, or the number of the task that failed plus 1."""
    function, arrays = pool.function, pool.function.parameters[1]
    count = arrays.offset(_TUPLE_LENGTH, "i8").load(I64)
    regions = function.emit(POINTER, f"alloca ptr, {count}")
    with function.loop(count) as number:
        array = arrays.offset(_TUPLE_ITEMS, "i8").offset(number, "ptr").load(POINTER)
        regions.offset(number, "ptr").store(array.offset(_ARRAY_DATA, "i8").load(POINTER))
    table, workspace = regions.load(POINTER), regions.offset(WORKSPACE_REGION, "ptr").load(POINTER)
    scratch, task = workspace.offset(WORKSPACE_HEADER, "i8"), Variable(table.offset(2, "i64"))
    workspace.store(function.integer(0))
    pool.add(_RUNS, 1)
    with function.loop(table.load(I64)) as number:
        kernel, arguments = task.value.load(POINTER), task.value.offset(4, "i64")
        units, grain, length = (task.value.offset(n, "i64").load(I64) for n in (1, 2, 3))
        shared = Variable(function.constant(Type("i1"), 0))
        # Under load each run keeps to its own core, which wastes nothing on meeting the others.
        with function.when((grain > 0) & pool.read(_RUNS).equals(1)):
            shared.value = pool.exchange(_OWNED, 0, 1)

        def together() -> None:
            fields = (kernel, regions, arguments, scratch, table.offset(1, "i64").load(I64), grain)
            for field, value in enumerate(fields, _KERNEL):
                pool.word(field).store(value)
            _share(pool, units)
            pool.write(_OWNED, 0)

        def alone() -> None:
            scratch.store(function.integer(-1))
            function.call(VOID, kernel, regions, arguments, function.integer(0), units, scratch)

        function.either(shared.value, together, alone)
        with function.when(workspace.load(I64).differs(0)):
            pool.add(_RUNS, -1)
            function.finish(number + 1)
        task.value = arguments.offset(length, "i64")
    pool.add(_RUNS, -1)
    function.finish(function.integer(0))


def _share(pool: _Pool, units: Value) -> None:
    function, threads = pool.function, pool.read(THREAD_COUNT)
    pool.write(_DONE, 0)
    with function.loop(threads) as thread:
        pool.scratch(thread).store(function.integer(-1))
    # A helper may start on any range as soon as it is written, so all else must be ready by then.
    with function.loop(threads) as thread:
        first, end = ((units * n + threads - 1) // threads for n in (thread, thread + 1))
        pool.write(thread * LINE + RANGES, first | (end << 32))
    function.do("fence seq_cst")
    with function.when(pool.read(_SLEEPERS) > 0):
        pool.wake()
    pool.work(0)
    spins = Variable(function.integer(0))
    with function.repeat() as leave_if:
        leave_if(pool.read(_DONE) >= units)
        spins.value += 1
        # A helper that is this late has lost its core, and may need ours.
        function.either(spins.value < _PATIENT_SPINS, pool.pause, lambda: _sleep_briefly(function))


def _sleep_briefly(function: Function) -> None:
    function.call(I32, "usleep", function.constant(I32, 20))


def _help(pool: _Pool) -> None:
    """A helper thread's life: work, spin for a short while, sleep."""
    function, thread = pool.function, pool.function.parameters[1]
    last_work, last_run = Variable(pool.now()), Variable(pool.now())
    with function.repeat() as leave_if:
        leave_if(pool.read(STOPPED).differs(0))
        worked, now, runs = pool.work(thread) > 0, pool.now(), pool.read(_RUNS)
        last_work.value = worked.select(now, last_work.value)
        last_run.value = (worked | runs.equals(1)).select(now, last_run.value)
        idle = (now - last_work.value > _SPIN_DURING_RUN_NS) | (
            now - last_run.value > _SPIN_AFTER_RUN_NS
        )
        with function.when(idle | (runs > 1)):
            wakeups = pool.read(_WAKEUPS)
            pool.add(_SLEEPERS, 1)
            span = pool.read(thread * LINE + RANGES)
            with function.when(
                ((span & 0xFFFFFFFF) >= (span >> 32)) & pool.read(STOPPED).equals(0)
            ):
                pool.futex(FUTEX_WAIT, wakeups & 0xFFFFFFFF)
            pool.add(_SLEEPERS, -1)
            last_work.value = last_run.value = pool.now()
        pool.pause()
