"""A script that ends a private Ray's processes and removes its folder, if its owner is killed first.

It sleeps until its standard input closes. Most of Ray dies with the owner, but its agents and folder do not.
"""

import contextlib
import os
import shutil
import sys
import time


def end_processes_of(folder: str) -> None:
    """End Ray's processes that were given this folder or, having renamed themselves, log to it."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            renamed = bool(words) and words[0].startswith("ray::")
            paths = [file.path for file in process.open_files()] if renamed else []
            paths += [
                word.partition("=")[2]
                for word in words
                if word.startswith(("--session", "--log", "--object-store"))
            ]
            if any(path.startswith(folder + os.sep) for path in paths):
                process.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()
    for pause in (0.0, 1.0):  # A process may have been starting at the first look.
        time.sleep(pause)
        end_processes_of(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
