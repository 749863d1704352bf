"""FAR's measured features as window SQL, for DuckDB and Spark.

The table `log` has user_id, item_id, category, t (microseconds), position and clicked. Windows cannot express
late clicks, so here a click happens when its item is shown.
"""

from wearout.data.log import MINUTE
from wearout.features.sweep import RETENTION, WINDOWS


def window_sql():
    def window(keys, span):
        return f"(PARTITION BY {keys} ORDER BY t RANGE BETWEEN {span} PRECEDING AND 1 PRECEDING)"

    windows = {
        "by_item": window("user_id, item_id", RETENTION),
        "by_category": window("user_id, category", RETENTION),
        "by_user": window("user_id", RETENTION),
        **{f"last_{minutes}": window("user_id, item_id", minutes * MINUTE) for minutes in WINDOWS},
    }
    columns = {"user_clicks_before": "count(click_t) OVER by_user"}
    for kind, time, position in (("view", "t", "position"), ("click", "click_t", "click_position")):
        for prefix, over in (("", "by_item"), ("cat_", "by_category")):
            columns[f"{prefix}{kind}s_before"] = f"count({time}) OVER {over}"
            columns[f"{prefix}time_since_last_{kind}"] = f"(t - max({time}) OVER {over}) / {MINUTE}"
            columns[f"{prefix}time_since_first_{kind}"] = f"(t - min({time}) OVER {over}) / {MINUTE}"
        columns[f"last_{kind}_position"] = f"max_by({position}, {time}) OVER by_item"
        columns[f"first_{kind}_position"] = f"min_by({position}, {time}) OVER by_item"
        columns[f"avg_{kind}_position"] = f"avg({position}) OVER by_item"
        columns |= {f"{kind}s_in_{minutes}": f"count({time}) OVER last_{minutes}" for minutes in WINDOWS}
    return f"""
        WITH events AS (
            SELECT *, CAST(floor(t / {MINUTE}) AS BIGINT) AS minute,
                CASE WHEN clicked = 1 THEN t END AS click_t,
                CASE WHEN clicked = 1 THEN position END AS click_position
            FROM log
        ), cells AS (
            SELECT item_id, minute, count(*) AS views, count(click_t) AS clicks, min(t) AS first_t
            FROM events GROUP BY item_id, minute
        ), rates AS (
            SELECT item_id, minute, sum(clicks) OVER earlier / sum(views) OVER earlier AS ctr,
                min(first_t) OVER (PARTITION BY item_id) AS first_t
            FROM cells WINDOW earlier AS
                (PARTITION BY item_id ORDER BY minute
                 RANGE BETWEEN {RETENTION // MINUTE} PRECEDING AND 1 PRECEDING)
        )
        SELECT user_id, item_id, t, ctr, (t - first_t) / {MINUTE} AS item_age,
            {", ".join(f"{sql} AS {name}" for name, sql in columns.items())}
        FROM events JOIN rates USING (item_id, minute)
        WINDOW {", ".join(f"{name} AS {sql}" for name, sql in windows.items())}
    """
