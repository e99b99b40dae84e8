"""The `dualplane` command. Each subcommand is a module with `main(words) -> int`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from dualplane._version import __version__
from dualplane.errors import DualplaneError

__all__ = ["main"]

COMMANDS = {
    "run": "start torchrun with the settings under which hosts can come and go",
    "status": "show what each rank of a running job is doing, and who is late",
    "verify": "check that a script resumes with the same bits",
    "doctor": "check that a job could run here, and measure its links",
    "inspect": "list and verify checkpoints",
    "export": "write one module of a checkpoint as safetensors files that from_pretrained opens",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="dualplane", epilog="See `dualplane COMMAND --help` for a command's options.")
    parser.add_argument("--version", action="version", version=f"dualplane {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command
    command = importlib.import_module(f"{__name__}.{name}")  # Only now, since most of them import torch.
    try:
        code: int = command.main(words[1:])
        sys.stdout.flush()
    except DualplaneError as error:
        print(f"dualplane {name}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return code
