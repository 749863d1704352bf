import sys
from unittest.mock import Mock

import pytest

from wearout.cli import startup


@pytest.mark.parametrize(("installed", "hidden"), [({}, True), ({"mine": ["mine:Ranker"]}, False)])
def test_scikit_learn_is_hidden_only_where_no_plug_in_could_need_it(installed, hidden, monkeypatch):
    process = Mock(modules={})
    for name, stand_in in {"sys": process, "gc": Mock(), "atexit": Mock(), "plugins": installed.copy}.items():
        monkeypatch.setattr(startup, name, stand_in)
    startup.prepare_process("train")
    assert ("sklearn" in process.modules) == hidden


def test_calling_the_command_from_python_leaves_scikit_learn_alone(command):
    command("train", "--help")
    assert sys.modules.get("sklearn", "not imported") is not None
