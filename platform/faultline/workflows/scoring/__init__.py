"""The scoring pipeline: list the backlog, score it and write the results."""
