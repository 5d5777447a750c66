"""Distributed execution. Only this package imports Ray."""

import os

from faultline.telemetry import disable_telemetry

disable_telemetry()  # of every library, since local workers inherit this environment

# Ray reads these when it is imported.
if not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # one machine: bind to loopback
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault(
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0"
)  # fits write their own checkpoints
os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
# Otherwise a thread that calls Ray after shutdown starts a cluster without our settings.
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
