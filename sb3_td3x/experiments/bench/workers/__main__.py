"""One library in a process of its own. It answers each line of JSON on stdin with one on stdout."""

import json
import os
import sys


def _worker(library: str) -> object:
    """The imports are late, since RLtools must not meet torch."""
    if library == "RLtools":
        from .rltools import RLtoolsWorker

        return RLtoolsWorker()
    from .models import Worker

    return Worker(library)


def serve(library: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not mix with the replies.
    worker = _worker(library)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
