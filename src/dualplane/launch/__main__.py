"""The program that torchrun starts for each rank under `dualplane run --drop-in`: the script's supervisor."""

import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = sys.path[1]  # No file in the working directory may stand in for a module that we import.

    from dualplane.launch.supervisor.drop_in import main

    main(sys.argv[1:])
