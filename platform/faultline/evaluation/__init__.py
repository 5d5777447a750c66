"""How well an inspector does, and whether the line still looks like its training."""
