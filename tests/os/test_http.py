import pytest

from durafold import AttemptFailed
from durafold.supervisor.output.http_delivery import Receiver


def test_a_certificate_file_that_is_missing_is_named_and_matters_only_to_https(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    Receiver("http://127.0.0.1/logs", None, 1)  # Neither sends anything.
    with pytest.raises(AttemptFailed, match="SSL_CERT_FILE"):
        Receiver("https://127.0.0.1/logs", None, 1)
