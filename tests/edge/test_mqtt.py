import subprocess
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.edge.mqtt import BrokerAddress, MqttSink
from faultline.errors import UsageError
from tests.services import wait_until


@given(st.text(min_size=1), st.text(min_size=1))
def test_credentials_survive_percent_encoding(username, password):
    url = f"mqtts://{quote(username, safe='')}:{quote(password, safe='')}@127.0.0.1/line/1"
    address = BrokerAddress.from_url(url, "default")
    assert address == BrokerAddress("127.0.0.1", 8883, "line/1", True, username, password)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1",
        "http://127.0.0.1:1883",
        "mqtt://",
        "mqtt://user:secret/1@127.0.0.1",
        "mqtt://user:secret@127.0.0.1:99999",
        "mqtt://user:secret@127.0.0.1/line/#",
        "mqtt://user:secret@127.0.0.1/line/+",
        "mqtt://127.0.0.1/$SYS",
        "mqtt://127.0.0.1/%00",
    ],
)
def test_invalid_url_is_refused_without_its_password(url):
    with pytest.raises(UsageError, match="--mqtt") as error:
        BrokerAddress.from_url(url, "default")
    assert "secret" not in str(error.value)


def test_broker_checks_the_password(broker, tmp_path, monkeypatch, caplog):
    broker.stop()
    passwords, settings = tmp_path / "passwords", tmp_path / "mosquitto/mosquitto.conf"
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "line", "s3cret"], check=True)
    settings.write_text(
        settings.read_text().replace("allow_anonymous true", f"password_file {passwords}")
    )
    broker.start()
    url = f"mqtt://line@127.0.0.1:{broker.port}"
    monkeypatch.setenv("FAULTLINE_MQTT_PASSWORD", "wrong")
    with MqttSink(BrokerAddress.from_url(url, "topic"), "refused"):
        wait_until(lambda: "Not authorized" in caplog.text, 10)
    monkeypatch.setenv("FAULTLINE_MQTT_PASSWORD", "s3cret")
    with MqttSink(BrokerAddress.from_url(url, "topic"), "accepted") as sink:
        sink.send_messages([{"verdict": "pass"}])
    assert "as accepted" in broker.log.read_text()
