"""Stand-ins for the tuner's jobs, in a module that its workers can import."""

import os
import signal
import time

from rockgen.errors import RockgenError
from rockgen.files import write_atomically


def trial(behaviour, log=None):
    """A number is the cost. `log` is a file that gets a line for each trial that starts."""
    if log:
        with open(log, "a") as file:  # noqa: PTH123
            print(behaviour, file=file)
    if behaviour == "crash":
        os.abort()
    if behaviour == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if behaviour == "full":
        write_atomically("/dev/full", "program")
    if behaviour == "hang":
        time.sleep(3600)
    if behaviour == "wrong":
        raise RockgenError("wrong results")
    if behaviour == "pid":
        return os.getpid()
    return float(behaviour)
