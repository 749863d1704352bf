"""KuaiRand (Gao et al., CIKM 2022): a short-video feed, one item a request."""

from wearout.io.formats.format import Format

FORMAT = Format(
    logs=("log_*.csv*",),
    items=("video_features_basic*.csv*",),
    columns={
        "item_id": ["video_id"],
        "timestamp": ["time_ms"],
        "clicked": ["is_click"],
        "dwell": ["play_time_ms"],
        "category": ["tag"],
        "published": ["upload_dt"],
    },
    leaking_file="video_features_statistic",
)
