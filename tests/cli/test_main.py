from importlib.metadata import version


def test_the_version_is_that_of_the_installed_package(command):
    assert command("--version")[:2] == (0, f"wearout {version('wearout')}\n")


def test_ctrl_c_ends_with_status_1_and_no_traceback(command, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("wearout.execution.local.workspace.Workspace.read", interrupted)
    status, _, said = command("check", "log.csv")
    assert status == 1
    assert "Traceback" not in said
