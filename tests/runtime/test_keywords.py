import inspect

from wearout.io.options import ReadOptions
from wearout.runtime.keywords import documents_keywords


def test_help_shows_each_option_once_before_what_is_returned():
    @documents_keywords(ReadOptions)
    def count(source, *, items=3, **reading):
        """Count rows.

        Returns:
            The keywords.
        """
        return reading

    parameters = inspect.signature(count).parameters
    assert (parameters["timezone"].default, parameters["items"].default) == ("UTC", 3)
    assert "reading" not in parameters
    assert count.__doc__.index("    timezone: The zone") < count.__doc__.index("Returns:")
    assert count("log.csv", timezone="Asia/Tokyo") == {"timezone": "Asia/Tokyo"}
