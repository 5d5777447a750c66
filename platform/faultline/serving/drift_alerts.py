"""Sends the drift of online inspections to the webhook."""

import logging
import threading

from faultline.errors import describe_error
from faultline.notifications import Notifier
from faultline.reporting.monitoring import detect_recent_drift, notify_drift

_CHECK_INTERVAL_SECONDS = 60.0
log = logging.getLogger(__name__)


def run_drift_alert_loop(notifier: Notifier, root: str, stopped: threading.Event) -> None:
    """Every replica may run it: the notifier sends each event once."""
    while not stopped.is_set():
        try:
            drifts, _ = detect_recent_drift(root, None)
            notify_drift(notifier, root, drifts)
            notifier.flush_outbox()
        except Exception as error:  # the next check is the retry
            log.warning("Drift cannot be checked: %s", describe_error(error))
        stopped.wait(_CHECK_INTERVAL_SECONDS)
