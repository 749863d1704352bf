"""Diagnose a pandas table, and add the fatigue features to a model of your own. Needs scikit-learn."""

# %% Your own table. This one is simulated.
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import wearout

feed = wearout.simulate(rows=200_000, ranker="personalised").frame.to_pandas()
shown = feed[["user_id", "item_id", "timestamp", "clicked", "position", "category", "base_score"]]

# %% As the last line of a cell, `diagnosis` shows the whole report.
diagnosis = wearout.diagnose(shown)
print(diagnosis.summary)
diagnosis.save("report")

# %% The features carry the index of your rows. Each row sees only what came before it.
features = wearout.fatigue_features(shown)
fatigue = ["views_before", "clicks_before", "cat_views_before", "views_in_1440", "time_since_last_view"]
table = shown.join(features[fatigue], how="inner")

# %% Train on the older rows and test on the newer, without and with them.
newer = table["timestamp"] > table["timestamp"].quantile(0.8)
train, test = table[~newer], table[newer]
own = ["base_score", "position"]
for name, columns in {"without": own, "with": own + fatigue}.items():
    model = HistGradientBoostingClassifier(max_depth=3, random_state=0).fit(train[columns], train["clicked"])
    auc = roc_auc_score(test["clicked"], model.predict_proba(test[columns])[:, 1])
    print(f"AUC {name} the fatigue features: {auc:.3f}")
