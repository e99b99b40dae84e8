"""Make the packages in TEST_HIDDEN_PACKAGES seem not to be installed. Python imports this module as it starts."""

import os
import sys
from importlib.machinery import PathFinder

HIDDEN = os.environ["TEST_HIDDEN_PACKAGES"].split()


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HIDDEN else super().find_spec(name, path, target)

    @staticmethod
    def find_distributions(*contexts):
        is_hidden = any(context.name in HIDDEN for context in contexts)
        return [] if is_hidden else PathFinder.find_distributions(*contexts)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
del __file__  # `--drop-in` would take this for the script's own code.
