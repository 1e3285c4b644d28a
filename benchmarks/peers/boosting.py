"""The usual imputer of a pipeline: a LightGBM model for each column, or a group-by where that does better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from ..data.keyed import centre, error, is_category

if TYPE_CHECKING:
    import lightgbm

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.125, 5000
_MOST_CLASSES = 20  # LightGBM grows a tree for each class in every round
_LEAST_LEVEL_ROWS = 4  # on average, in a column that is grouped by
_ROUNDS, _PATIENCE, _ROWS_PER_LEAF = 300, 10, 200
_SETTINGS = {"learning_rate": 0.12, "feature_fraction": 0.7, "lambda_l2": 1, "max_bin": 511, "verbose": -1}


@dataclass
class ColumnModel:
    """Where the group-by knows a row's level, it answers. The booster or the centre answers elsewhere."""

    target: pd.Series  # in training
    booster: lightgbm.Booster | None
    by_level: pd.Series | None = None  # its index is named for the column that is grouped by

    def predict(self, rows: pd.DataFrame) -> pd.Series:
        return self.overruled(self.boosted(rows), rows)

    def boosted(self, rows: pd.DataFrame) -> pd.Series:
        if self.booster is None:
            return pd.Series(centre(self.target), rows.index)
        outputs = self.booster.predict(rows.drop(columns=self.target.name))
        if is_category(self.target):
            codes = outputs.argmax(1) if outputs.ndim == 2 else (outputs > 0.5).astype(int)
            outputs = self.target.cat.categories[codes]
        return pd.Series(outputs, rows.index)

    def overruled(self, boosted: pd.Series, rows: pd.DataFrame) -> pd.Series:
        if self.by_level is None:
            return boosted
        found = self.by_level.reindex(rows[self.by_level.index.name]).set_axis(rows.index)
        return boosted.where(found.isna(), found.astype(boosted.dtype))


def fit_peer(table: pd.DataFrame, names: list[str]) -> list[ColumnModel]:
    """For the columns of those `names`. The rows must be in random order."""
    sources = [name for name, count in table.nunique().items() if count * _LEAST_LEVEL_ROWS < len(table)]
    return [_fit_column(table[table[name].notna()], name, sources) for name in names]


def fill_by_peer(models: list[ColumnModel], table: pd.DataFrame) -> pd.DataFrame:
    filled = table.copy()
    for model in models:
        gaps = table[model.target.name].isna()
        fills = model.predict(table[gaps])
        is_whole = not is_category(model.target) and model.target.mod(1).eq(0).all()
        filled.loc[gaps, model.target.name] = fills.round() if is_whole else fills
    return filled


def _fit_column(rows: pd.DataFrame, name: str, sources: list[str]) -> ColumnModel:
    spared = min(int(_VALIDATION_SHARE * len(rows)), _MOST_VALIDATION_ROWS)
    validation, training = rows[:spared], rows[spared:]
    plain = ColumnModel(training[name], _boost(training, validation, name))
    tables = (_group_by(training, source, name) for source in sources if source != name)
    models = [plain, *(ColumnModel(plain.target, plain.booster, each) for each in tables)]
    boosted = plain.boosted(validation)
    return min(models, key=lambda model: error(model.overruled(boosted, validation), validation[name]))


def _boost(training: pd.DataFrame, validation: pd.DataFrame, name: str) -> lightgbm.Booster | None:
    import lightgbm  # the project does not depend on it

    classes = len(training[name].cat.categories) if is_category(training[name]) else 0
    if classes > _MOST_CLASSES:
        return None
    objective = {0: "regression", 2: "binary"}.get(classes, "multiclass")
    leaves = min(max(len(training) // _ROWS_PER_LEAF, 16), 255)
    settings = _SETTINGS | {
        "objective": objective,
        "num_leaves": leaves,
        "num_class": classes if classes > 2 else 1,
    }

    def dataset(rows: pd.DataFrame) -> lightgbm.Dataset:
        return lightgbm.Dataset(rows.drop(columns=name), rows[name].cat.codes if classes else rows[name])

    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(settings, dataset(training), _ROUNDS, [dataset(validation)], callbacks=[stop])


def _group_by(rows: pd.DataFrame, source: str, name: str) -> pd.Series:
    """Each level's mean, or its commonest class."""
    if not is_category(rows[name]):
        return rows.groupby(source, observed=True)[name].mean()
    counts = rows.groupby([source, name], observed=True).size().sort_values()
    return counts.index.to_frame(index=False).groupby(source, observed=True)[name].last()
