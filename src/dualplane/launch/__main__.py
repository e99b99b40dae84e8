"""The program that torchrun starts for each rank under `dualplane run --drop-in`: the script's supervisor."""

import gc
import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = sys.path[1]  # No file in the working directory may stand in for a module that we import.

    gc.disable()  # The first worker waits for this import, which collections would only slow down.
    from dualplane.launch.supervisor.drop_in import main

    gc.freeze()
    gc.enable()
    main(sys.argv[1:])
