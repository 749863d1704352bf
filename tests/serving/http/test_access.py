import pytest
from starlette.exceptions import HTTPException

from wearout.serving.http.access import check_access


def request(headers, version="1.1"):
    headers = {"host": "127.0.0.1:8000"} | headers
    return {
        "headers": [(name.encode(), text.encode()) for name, text in headers.items()],
        "http_version": version,
    }


@pytest.mark.parametrize(
    ("headers", "version"),
    [
        ({"x-forwarded-for": "127.0.0.1"}, "1.1"),
        ({"forwarded": "for=192.0.2.1"}, "1.1"),
        ({"x-real-ip": "192.0.2.1"}, "1.1"),
        ({"via": "1.1 proxy"}, "1.1"),
        ({"connection": "close"}, "1.0"),
    ],
)
def test_a_request_through_a_proxy_needs_a_token(headers, version):
    with pytest.raises(HTTPException, match=r"403.*proxy.*WEAROUT_TOKEN"):
        check_access(request(headers, version), None)
    check_access(request(headers | {"authorization": "Bearer secret"}, version), b"secret")


@pytest.mark.parametrize(("headers", "version"), [({"connection": "close"}, "1.1"), ({}, "1.0")])
def test_a_direct_request_needs_none(headers, version):
    assert check_access(request(headers, version), None) is None
