import pytest

import wearout
from tests.evaluation.logs_and_rankers import feed


def test_train_takes_the_keywords_of_read_log_beside_its_settings():
    theirs = feed().rename({"user_id": "member"})
    ranker = wearout.train(
        theirs, "far-plus", columns={"user_id": "member"}, groups=["author"], trees=1
    ).ranker
    assert (ranker.groups, ranker.settings.trees) == ({"author"}, 1)


@pytest.mark.parametrize(("clicked", "reason"), [(0, "no clicks"), (1, "--column clicked=")])
def test_an_export_with_one_outcome_does_not_replace_a_served_model(command, tmp_path, clicked, reason):
    wearout.train(feed(), "ctr").save(tmp_path / "model")
    before = (tmp_path / "model/manifest.json").read_bytes()
    feed().select("user_id", "item_id", "timestamp", clicked=clicked).write_parquet(
        tmp_path / "export.parquet"
    )
    status, _, errors = command("train", tmp_path / "export.parquet", "--out", tmp_path / "model")
    assert status == 2 and reason in errors
    assert (tmp_path / "model/manifest.json").read_bytes() == before
