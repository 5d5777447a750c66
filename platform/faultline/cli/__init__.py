"""The faultline command."""
