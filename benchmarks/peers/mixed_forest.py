"""A chained forest for frames, with classifiers for the categories."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from ..data.mixed import categories
from .imputers import ROUNDS, TREES


def mixed_forest(table: pd.DataFrame) -> pd.DataFrame:
    """Each column in turn from all the others, fewest gaps first. Its integers are left unrounded."""
    gaps, names = table.isna(), categories(table)
    filled = table.fillna(
        {name: table[name].mode()[0] if name in names else table[name].mean() for name in table}
    )

    def features(name: str) -> np.ndarray:
        return (pd.get_dummies(filled[name]) if name in names else filled[[name]]).to_numpy(np.float32)

    blocks = {name: features(name) for name in table}
    for name in list(gaps.sum()[gaps.any()].sort_values().index) * ROUNDS:
        others, gap = np.hstack([block for other, block in blocks.items() if other != name]), gaps[name]
        kind = ExtraTreesClassifier if name in names else ExtraTreesRegressor
        forest = kind(TREES, max_features=0.33, random_state=0)
        filled.loc[gap, name] = forest.fit(others[~gap], filled[name][~gap]).predict(others[gap])
        blocks[name] = features(name)
    return filled
