"""How much memory this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _group_limits() -> list[int]:
    """Those of a Linux container or job, which psutil does not see. A group is also bound by all above it."""
    limits, files = [], {GROUPS / "memory.max", GROUPS / "memory/memory.limit_in_bytes"}
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            own = Path(line.split(":", 2)[-1].lstrip("/"))
            for group in (own, *own.parents):
                files |= {GROUPS / group / "memory.max", GROUPS / "memory" / group / "memory.limit_in_bytes"}
    for file in files:
        with suppress(OSError, ValueError):  # A group without a limit has the word "max".
            limits.append(int(file.read_text()))
    return limits


def memory_limit() -> int:
    """In bytes."""
    return min([psutil.virtual_memory().total, *_group_limits()])
