"""Stock programs for `dualplane run --drop-in`. None imports dualplane."""
