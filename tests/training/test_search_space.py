import pytest

from wearout.errors import InputError
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.registry import RANKERS, ranker_type
from wearout.rankers.trees.far import FarSettings
from wearout.training.search_space import HELD, RANGES, Span, parse_range, ranges


@pytest.mark.parametrize("name", RANKERS)
def test_every_ranker_has_something_to_search_and_every_range_holds_valid_settings(name):
    kind = ranker_type(name).settings_type
    assert ranges(kind)
    for setting, within in ranges(kind).items():
        for value in (within.low, within.high) if isinstance(within, Span) else within:
            assert getattr(kind(**{setting: value}), setting) == value


def test_the_tables_name_only_settings_that_exist():
    known = {setting for name in RANKERS for setting in ranker_type(name).settings_type.model_fields}
    assert known >= HELD | RANGES.keys()


def test_one_rule_gives_each_ranker_a_range_around_its_own_default():
    for kind in (FarSettings, FrecSettings):
        rate = kind().learning_rate
        assert ranges(kind)["learning_rate"] == Span(rate / 4, min(rate * 4, 1))
    assert not ranges(FrecSettings).keys() & {"epochs", "width", "fusion", "retention_days"}


@pytest.mark.parametrize(
    ("setting", "text", "expected"),
    [
        ("window", "10..60", Span(10, 60)),
        ("alpha", "0..1", Span(0.0, 1.0)),
        ("cross", "true,false", (True, False)),
        ("channels", "8,16; 32", ((8, 16), (32,))),
    ],
)
def test_a_users_range_takes_the_settings_type(setting, text, expected):
    assert repr(parse_range(FrecSettings, "frec", {}, setting, text)) == repr(expected)


@pytest.mark.parametrize(
    "given", ["window=60..10", "window=0..5", "window=", "windw=1,2", "cross=false..true"]
)
def test_a_bad_range_is_refused_by_name(given):
    setting, text = given.split("=")
    with pytest.raises(InputError, match=setting):
        parse_range(FrecSettings, "frec", {}, setting, text)
