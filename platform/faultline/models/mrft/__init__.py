"""The MRFT method: feature reconstruction with a memory bank."""
