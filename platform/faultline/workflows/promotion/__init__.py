"""The promotion pipeline: the gate, rollback and threshold tuning."""
