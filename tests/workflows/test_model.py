import wearout
from tests.evaluation.contestants import feed


def test_train_takes_the_keywords_of_read_log_beside_its_settings():
    theirs = feed().rename({"user_id": "member"})
    ranker = wearout.train(
        theirs, "far-plus", columns={"user_id": "member"}, groups=["author"], trees=1
    ).ranker
    assert (ranker.groups, ranker.settings.trees) == ({"author"}, 1)
