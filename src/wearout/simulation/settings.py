"""The settings of a simulated feed, and the defaults of its `app` scenario."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

TRIAL_DAYS = 7
"""At the default settings, every live item is replaced within this time."""

_APP_CHANGES: dict[str, Any] = {
    "days": 28,
    "sessions": 16,
    "click_rate": 0.08,
    "catalogue": 300,
    "authors": 120,
    "ranker": "personalised",
    "item_strength": 0.2,
    "item_recovery_hours": 72,
    "category_strength": 0,
}
"""The settings whose defaults differ in the `app` scenario."""

APP_ONLY: dict[str, Any] = {
    "scroll_rate": 0.92,
    "related_rate": 0.6,
    "pushes_per_day": 2,
    "ranker_error": 0.3,
    "click_feedback": 0,
    "production_cap": 3,
    "tags": 40,
    "repost_share": 0.3,
    "embedding_noise": 0.25,
    "music_share": 0.15,
    "favourite_boost": 0.6,
    "similar_strength": 0.12,
    "tiring_authors": 8,
    "author_strength": 0.3,
    "tag_strength": 0,
    "push_strength": 0.2,
    "fatigue_growth": 0,
    "country_spread": 0.5,
    "annoyance": 0.005,
    "hide_rate": 0.001,
    "unsubscribe_rate": 0.001,
    "anonymous_share": 0.15,
}
"""The settings that only the `app` scenario has, with their defaults there."""


class FeedSettings(BaseModel):
    """The same settings give the same feed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scenario: Literal["feed", "app"] = Field(
        "feed", description="`feed` has one surface. `app` has three, and the settings below."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes every random draw.")
    rows: int = Field(300_000, ge=1, le=2_000_000_000, description="About how many rows to make.")
    days: float = Field(21, ge=0.1, le=366, description="How long the feed runs.")

    sessions: float = Field(12, ge=0.5, le=1000, description="Sessions of the average user, over all days.")
    session_visits: float = Field(3, ge=1, le=200, description="Slates seen in a typical session.")
    activity_spread: float = Field(1.1, ge=0, le=2, description="Spread of the log of users' activity.")
    taste: float = Field(1, ge=0, le=3, description="How much users' tastes differ; 0 for not at all.")
    click_rate: float = Field(0.06, gt=0, le=0.3, description="The log's click rate, were there no fatigue.")
    position_bias: float = Field(0.4, ge=0, le=3, description="Attention is position ** -position_bias.")
    arms: bool = Field(False, description="Split users at random into two identical arms, A and B.")

    catalogue: int = Field(200, ge=1, le=1_000_000, description="Items that are live at any time.")
    new_items_per_day: float = Field(
        30, ge=0, le=10_000, description="Each replaces the oldest. With 0, items neither change nor age."
    )
    categories: int = Field(10, ge=1, le=10_000, description="Number of categories.")
    authors: int = Field(50, ge=1, le=100_000, description="Number of authors.")

    ranker: Literal["popular", "personalised", "random"] = Field(
        "popular", description="What chooses the slates. `personalised` adds a `base_score` column."
    )
    ranker_noise: float = Field(0.3, ge=0, le=10, description="How much its order varies between visits.")
    candidates: int = Field(40, ge=1, le=10_000, description="Items on offer to the ranker at a visit.")
    list_length: int = Field(10, ge=1, le=1000, description="Items shown at a visit.")
    withdraw_clicked: bool = Field(False, description="Never offer a user an item that they clicked.")

    fatigue: bool = Field(True, description="False switches off every effect of earlier impressions.")
    item_fatigue: Literal["falling", "rising", "none"] = Field(
        "falling", description="What repeats do to interest. `rising` rises at first, then falls."
    )
    item_strength: float = Field(0.12, ge=0, le=10, description="How fast each impression of an item tires.")
    item_recovery_hours: float = Field(36, ge=0.01, description="Half-life of that effect.")
    category_strength: float = Field(0.02, ge=0, le=10, description="The same for a category; 0 for none.")
    category_recovery_hours: float = Field(2, ge=0.01, description="Half-life of the effect on a category.")
    tiring_spread: float = Field(0.4, ge=0, le=2, description="Spread of the log of users' speed of tiring.")

    scroll_rate: float = Field(1, gt=0, le=1, description="Chance of scrolling on to the next row of home.")
    related_rate: float = Field(0, ge=0, le=1, description="Chance that a click on home opens the carousel.")
    pushes_per_day: float = Field(0, ge=0, le=50, description="Pushes sent to the average user.")
    ranker_error: float = Field(0, ge=0, le=3, description="Production's lasting error on a user and story.")
    click_feedback: float = Field(0, ge=0, le=3, description="Production's bonus for a clicked author.")
    production_cap: int = Field(0, ge=0, le=4, description="Its cap on an item in 24 hours; 0 for none.")
    tags: int = Field(1, ge=1, le=100_000, description="Number of tags. An item has one to three.")
    repost_share: float = Field(0, ge=0, le=0.9, description="Share of items that retell a recent story.")
    embedding_noise: float = Field(0, ge=0, le=3, description="How far a repost lies from its original.")
    music_share: float = Field(0, ge=0, le=1, description="Share of items that never wear out.")
    favourite_boost: float = Field(0, ge=0, le=3, description="Extra interest in music once it is clicked.")
    similar_strength: float = Field(0, ge=0, le=10, description="How fast other posts of a story tire.")
    tiring_authors: int = Field(0, ge=0, description="Number of authors whom users tire of.")
    author_strength: float = Field(0, ge=0, le=10, description="How fast such an author's other items tire.")
    tag_strength: float = Field(0, ge=0, le=10, description="How fast other items with the same tags tire.")
    push_strength: float = Field(0, ge=0, le=10, description="How fast pushes tire, whatever they hold.")
    fatigue_growth: float = Field(0, ge=0, le=10, description="Weekly rise in all users' speed of tiring.")
    country_spread: float = Field(0, ge=0, le=2, description="Step in the log of that speed, by country.")
    annoyance: float = Field(0, ge=0, le=1, description="How much tiresome rows lower return visits.")
    hide_rate: float = Field(0, ge=0, le=0.1, description="Chance that a rested user hides a row.")
    unsubscribe_rate: float = Field(0, ge=0, le=0.1, description="The same, for leaving after a push.")
    anonymous_share: float = Field(0, ge=0, le=1, description="Share of users who log in part way through.")

    @property
    def is_app(self) -> bool:
        return self.scenario == "app"

    @model_validator(mode="before")
    @classmethod
    def _add_app_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _APP_CHANGES | APP_ONLY | values if values.get("scenario") == "app" else values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in () if self.is_app else APP_ONLY:
            if getattr(self, name) != FeedSettings.model_fields[name].default:
                raise ValueError(f"{name} belongs to the app scenario. Add scenario=app")
        for name in ("candidates", "catalogue"):
            if (limit := getattr(self, name)) < self.list_length:
                raise ValueError(
                    f"list_length is {self.list_length}, but {name} is only {limit}. Raise {name}"
                )
        return self
