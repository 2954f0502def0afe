"""What is particular to Linux: resource limits, anonymous files, process ties and locks."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Python omits a system call's wrapper if the machine that built it had an old C library:
# conda-forge's builds have no `os.memfd_create`. Such calls go to this machine's C library.
_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    """Return the `result` of a libc call, or raise OSError from errno if it is -1."""
    if result == -1:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


def usable_cores() -> int:
    """The cores that this process can keep busy, given its affinity and cgroup quota."""
    quotas = [
        *(text.split() for text in _cgroup_values("", "cpu.max")),
        *zip(
            _cgroup_values("cpu", "cpu.cfs_quota_us"),
            _cgroup_values("cpu", "cpu.cfs_period_us"),
            strict=False,
        ),
    ]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits])


def usable_memory() -> int:
    """Bytes of physical memory, or the cgroup's limit if that is less."""
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroup_values(controller: str, name: str) -> Iterator[str]:
    """A control file's text in this process's cgroup and each ancestor ("" is cgroup v2)."""
    root = Path("/sys/fs/cgroup", controller)
    groups = [Path()]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups = [own, *own.parents]
    for group in groups:
        with contextlib.suppress(OSError):
            yield (root / group / name).read_text().strip()


def resident_bytes(pid: int, *, mapped_files: bool = True) -> int:
    """A process's resident memory; 0 once it has ended."""
    try:
        resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
    except OSError:
        return 0
    return (resident if mapped_files else resident - shared) * _PAGE_BYTES


def _own_sizes() -> dict[str, int]:
    lines = map(str.split, Path("/proc/self/status").read_text().splitlines())
    return {words[0][:-1]: int(words[1]) << 10 for words in lines if words[-1] == "kB"}


def reserved_bytes() -> int:
    """The private memory that this process could write to, resident or not."""
    return _own_sizes()["VmData"]


def limit_reserved_bytes(size: int) -> None:
    """Have the kernel refuse this process any allocation that would take it past `size`."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    size = size if hard == resource.RLIM_INFINITY else min(size, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def peak_private_bytes() -> int:
    """The most that this process has had resident, less the files that it has mapped now."""
    sizes = _own_sizes()
    return sizes["VmHWM"] - sizes["RssFile"]


def anonymous_file(size: int) -> int:
    """The descriptor of a file in memory that has no name and does not count against /dev/shm."""
    descriptor = _check_result(_libc.memfd_create(b"graphkiln", _MFD_CLOEXEC))
    try:
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread of `parent` that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def try_lock(path: Path) -> int | None:
    """Lock `path` until the returned descriptor closes or the process dies; None if it is held."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool) -> Iterator[bool]:
    """A shared lock is waited for. An exclusive one is not: it gives whether it was free."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Put a file's content, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def allow_many_open_files() -> None:
    """Raise the soft limit on descriptors, often 1,024, to the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def cpu_features() -> str:
    """The instruction set extensions of this machine's processor."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def second_level_cache_bytes() -> int:
    """The size of the first core's second-level cache; 0 if the system does not say."""
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    return 0


FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
"""The number of the futex system call on each architecture."""
FUTEX_WAIT, FUTEX_WAKE = 128, 129
"""Its operations, for the threads of one process."""


def map_memory(size: int, descriptor: int = -1) -> mmap.mmap:
    """Fresh zeroed memory, or a file to read, on huge pages where the system has them."""
    if descriptor < 0:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    else:
        mapping = mmap.mmap(descriptor, size, mmap.MAP_SHARED, mmap.PROT_READ)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def descriptor_path(descriptor: int) -> str:
    """A path by which this process's children can open one of its open files."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def pin_memory(mapping: mmap.mmap) -> None:
    """Keep a mapping's pages resident until it closes. Raises OSError past `ulimit -l`."""
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
    _check_result(_libc.mlock(start, ctypes.c_size_t(len(mapping))))


def return_free_memory() -> None:
    """Have malloc give the blocks that it keeps for reuse back to the system."""
    if trim := getattr(_libc, "malloc_trim", None):  # Not in musl.
        trim(0)
