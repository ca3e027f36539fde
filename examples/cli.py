"""The command line that the examples share."""

import argparse
import sys

import anyio

from runtime import DeviceError, KernelError


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--policy",
        choices=["gpu", "cuda", "hip", "thread", "sequential"],
        help="where to run (default: a GPU if there is one, else host threads)",
    )
    return parser


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def run(main, parser):
    """Await `main(options)`. Bad input and a missing device end in one line, not a traceback."""
    parser.error = lambda message: parser.exit(2, f"{parser.prog}: {message}\n")
    try:
        anyio.run(main, parser.parse_args())
    except (ValueError, OSError, MemoryError, ImportError, DeviceError, KernelError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
