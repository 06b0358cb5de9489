"""The limits of Linux's control groups, version 1 or 2. A process is bound by its own group and by all above it."""

from pathlib import Path

_ROOT = Path("/")


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """Nothing for a file that is missing, or for the ways to say that there is no limit: "max" and -1."""
    return [int(word) for path in paths for line in _lines(path) for word in line.split() if word.isdecimal()]


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and its ancestors, as far up as they are mounted."""
    own: dict[str, Path] = {}
    for line in _lines(_ROOT / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    folders = []
    for line in _lines(_ROOT / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        group = None
        if kind == "cgroup2":
            group = own.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = own.get(controller)
        if group is not None:
            # A container's mount starts at its own group, though the process may know that by the host's name.
            top, mount_point = mount.split()[3:5]
            below = group.relative_to(top) if group.is_relative_to(top) else Path()
            folders += [_ROOT / mount_point.lstrip("/") / path for path in (below, *below.parents)]
    return folders


def cpu_limits() -> list[float]:
    """In cores."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = [_numbers(*(group / name for name in files)) for group in _groups("cpu")]
    return [numbers[0] / numbers[1] for numbers in found if len(numbers) == 2]


def memory_limits() -> list[tuple[int, int]]:
    """Each limit, with the bytes that the processes under it hold and the system cannot take back."""
    limits = []
    for group in _groups("memory"):
        if found := _numbers(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes"):
            statistics = dict(line.split() for line in _lines(group / "memory.stat"))
            limits.append((min(found), int(statistics.get("anon") or statistics.get("total_rss") or 0)))
    return limits
