"""Rankers from other packages, and the mistakes that their authors make."""

import sys

import pytest

import wearout
from tests.evaluation.logs_and_rankers import TINY, feed
from wearout.rankers import registry
from wearout.rankers.base import Settings
from wearout.training.checkpoints import fingerprint
from wearout.training.specs import ModelSpec

OWN_CTR = "from wearout.rankers.rules.simple import Ctr\nclass Mine(Ctr): pass\n"
NETWORK = """
from wearout.extend import NeuralRanker
from wearout.networks import Network
class Mine(NeuralRanker):
    network = "theirs:Net"
class Net(Network):
    def forward(self, history, candidates):
        return {}
    def training_scores(self, step):
        raise AssertionError("it was trained")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "plugins", registry.plugins.__wrapped__)

    def write(code, entry="mine = theirs:Mine"):
        (tmp_path / "theirs.py").write_text(code)
        (about := tmp_path / "theirs-1.dist-info").mkdir(exist_ok=True)
        (about / "METADATA").write_text("Name: theirs\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[wearout.rankers]\n{entry}\n")

    yield write
    sys.modules.pop("theirs", None)


def test_a_subclass_of_one_of_ours_is_saved_under_its_own_name_and_needs_its_package(install, tmp_path):
    install(OWN_CTR)
    wearout.train(feed(), "mine").save(tmp_path / "model")
    assert type(wearout.load(tmp_path / "model").ranker).__name__ == "Mine"
    assert registry.ranker_type("ctr").name == "ctr"
    install(OWN_CTR, entry="")
    with pytest.raises(wearout.InputError, match="needs that package installed"):
        wearout.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("code", "entry", "message"),
    [
        (OWN_CTR, "sasrec = theirs:Mine", "is given to wearout.* and theirs:Mine"),
        (OWN_CTR, "mine = theirs:Other", "cannot be imported.*Other"),
        (OWN_CTR, "mine = theirs:Ctr", "is called 'ctr'"),
        ("class Mine: pass", "mine = theirs:Mine", "must name a subclass"),
    ],
)
def test_a_wrong_entry_point_is_explained(install, code, entry, message):
    install(code, entry)
    with pytest.raises(wearout.InputError, match=message):
        registry.ranker_type(entry.split()[0])


def test_an_edit_of_the_package_voids_its_checkpoints(install):
    install(OWN_CTR)
    before = fingerprint(ModelSpec("mine", Settings()))
    assert fingerprint(ModelSpec("mine", Settings())) == before
    install(OWN_CTR + "# changed\n")
    assert fingerprint(ModelSpec("mine", Settings())) != before


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ("candidates.vectors", r"must give scores \[B, C\]"),
        ("candidates.vectors.sum(2) * len(history.mask)", "cannot be saved as ONNX"),
    ],
)
def test_a_network_that_could_not_be_saved_is_refused_before_it_is_trained(install, scores, message):
    install(NETWORK.format(scores))
    with pytest.raises(wearout.InputError, match=message):
        wearout.train(feed(), "mine", TINY)
