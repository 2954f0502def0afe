"""An executor whose device cannot be opened if it is `cuda:1`, and is lost by any run."""

from app.errors import OptionError
from app.runtime.device import DeviceLostError
from app.runtime.devices import open_device
from app.workers import executor_main, slots


def open_cpu(name, *arguments):
    if name == "cuda:1":
        raise OptionError("It has fallen off the bus.")
    return open_device("cpu", *arguments)


def poisoned(*_):
    raise DeviceLostError("an illegal memory access")


executor_main.open_device = open_cpu
slots.Program = poisoned
executor_main.main()
