"""Learning from labelled defects, on top of any method."""
