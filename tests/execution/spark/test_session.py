import pytest

import wearout
from tests.execution.logs import events


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("wearout.errors.find_spec", lambda module: None)
    with pytest.raises(wearout.InputError, match="the 'spark' extra"):
        wearout.diagnose(events(), spark="local[2]")


def test_missing_java_is_named(monkeypatch, tmp_path):
    pytest.importorskip("pyspark")
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(wearout.InputError, match="needs Java"):
        wearout.diagnose(events(), spark="local[2]")
