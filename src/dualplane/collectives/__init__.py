"""The calls: split, agree, move, join. Each algorithm is written once, for any plane."""
