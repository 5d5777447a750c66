from datetime import UTC, datetime

import pytest

from faultline import notifications
from faultline.notifications import Notifier, WebhookError, post_json
from tests.webhook import run_webhook


@pytest.fixture
def webhook(monkeypatch):
    monkeypatch.setattr(notifications, "_RETRY_DELAYS_SECONDS", (0.0, 0.0))
    with run_webhook() as webhook:
        yield webhook


def test_an_event_is_sent_once_until_it_is_resolved(webhook, tmp_path):
    onset = datetime(2027, 1, 5, 6, tzinfo=UTC)
    for _ in range(2):
        Notifier(webhook.url, str(tmp_path)).send_event("drift", "top", "darker", onset, {"n": 1})
    (event,) = webhook.events
    assert (event["event"], event["text"], event["details"]) == ("drift", "darker", {"n": 1})
    assert datetime.fromisoformat(event["onset"]) == onset

    notifier = Notifier(webhook.url, str(tmp_path))
    notifier.resolve_event("drift", "top")
    notifier.send_event("drift", "top", "darker again")
    assert len({event["id"] for event in webhook.events}) == 2


def test_undelivered_events_are_sent_later_in_order(webhook, tmp_path, caplog):
    webhook.failures += [500, 302, 404]
    notifier = Notifier(webhook.url, str(tmp_path))
    for subject in ("first", "second"):
        notifier.send_event("drift", subject, "darker")
    notifier.resolve_event("drift", "first")
    assert not webhook.events and "404" in caplog.text and "secret-path" not in caplog.text

    webhook.failures += [503, 503]
    for _ in range(2):
        Notifier(webhook.url, str(tmp_path)).flush_outbox()
    assert [event["subject"] for event in webhook.events] == ["first", "second"]


def test_an_event_is_sent_when_its_state_cannot_be_stored(webhook, tmp_path):
    (tmp_path / "file").touch()
    Notifier(webhook.url, f"{tmp_path}/file/alerts").send_event("scoring_failed", "out", "no disk")
    assert [event["text"] for event in webhook.events] == ["no disk"]


def test_credentials_in_the_url_become_basic_authentication(webhook):
    post_json(webhook.url.replace("://", "://user:p%40ss@"), {})
    assert webhook.headers[0]["Authorization"] == "Basic dXNlcjpwQHNz"


def test_a_url_that_is_not_http_is_refused(tmp_path):
    with pytest.raises(WebhookError, match="http://"):
        post_json(f"file://{tmp_path}/hook", {})
