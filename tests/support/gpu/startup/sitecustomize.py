"""Give this interpreter the simulated GPU. Python imports a module of this name as it starts."""

import sys
from pathlib import Path

# A launcher has no use for one, and the fork server and its helper also serve the tests that have none.
_OTHERS = ("torch.distributed.run", "multiprocessing.forkserver", "multiprocessing.resource_tracker")

if not any(name in word for name in _OTHERS for word in sys.orig_argv[1:4]):
    sys.path.append(str(Path(__file__).parents[4]))
    from tests.support import gpu

    gpu.simulate()
    # `--drop-in` would take these patches for the script's own, and import nothing ahead of a restart.
    for name in [name for name in sys.modules if name.startswith(gpu.__name__)]:
        del sys.modules[name].__file__
