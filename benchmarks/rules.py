"""How often `fit` finds a rule where there is none, and what rules and detection limits cost and give."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import vadfast

_SHAPES = ("normal", "normal", "skewed", "count", "binary", "ordinal", "category", "curved", "heavy")


def without_rules(seed: int) -> pd.DataFrame:
    """Columns of many sorts that share two factors, strongly or weakly. Any row is possible."""
    random = np.random.default_rng(seed)
    rows, width = int(np.exp(random.uniform(np.log(50), np.log(5000)))), random.integers(3, 16)
    factors, columns = random.normal(size=(rows, 2)), {}
    factors[:, 0] += random.choice([0, 2]) * (random.random(rows) < 0.4)  # two clusters, in half the tables
    factors /= factors.std(0)
    for index in range(width):
        turn, loading = random.normal(0, 0.6), random.uniform(0.2, 0.95)
        z = loading * factors @ [np.cos(turn), np.sin(turn)] + (1 - loading**2) ** 0.5 * random.normal(
            size=rows
        )
        columns[f"c{index}"] = _shaped(random.choice(_SHAPES), z, random)
    table = pd.DataFrame(columns)
    chance = random.uniform(0.05, 0.4) / (1 + np.exp(-random.choice([0, 2]) * factors[:, :1]))
    return table.mask(random.random(table.shape) < chance)


def _shaped(shape: str, z: np.ndarray, random: np.random.Generator) -> Any:
    centre, scale = random.normal(0, 3), random.choice([1, 1, 1, 0.1, 10, 100])
    if shape == "count":
        return random.poisson(np.exp(random.uniform(0, 2.5) + 0.5 * z))
    if shape == "binary":
        return z > random.normal(0, 0.7)
    if shape == "ordinal":
        return np.array(list("abcde"))[np.digitize(z, np.sort(random.normal(0, 0.8, random.integers(2, 5))))]
    if shape == "category":
        logits = np.outer(z, random.normal(0, 1.5, 4)) + random.gumbel(size=(len(z), 4))
        return np.array(list("wxyz"))[logits.argmax(1)]
    curves = {
        "normal": centre + z,
        "skewed": np.exp(centre / 3 + random.uniform(0.3, 1) * z),
        "curved": centre + z**2 + random.normal(0, 0.5, len(z)),
        "heavy": centre + z / np.sqrt(random.chisquare(4, len(z)) / 4),
    }
    return (scale * curves[shape]).round(random.choice([2, 8]))


def false_rules(repetitions: int) -> None:
    tables = 0
    for seed in range(2 * repetitions):
        if rules := vadfast.fit(without_rules(seed), effort="fast", epochs=2).rules:
            tables += 1
            print(f"table {seed}: {rules}")
    print(f"{tables} of {2 * repetitions} tables got a rule")


def below_limit(seed: int, rows: int = 1000) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The full table, and the same with a third of the log-normal x written as a detection limit."""
    random = np.random.default_rng(seed)
    age = random.normal(size=rows)
    x = np.exp(0.4 * age + random.normal(0, 0.9, rows))
    full = pd.DataFrame({"age": age, "x": x, "y": 0.5 * np.log(x) + 0.3 * age + random.normal(0, 0.7, rows)})
    limit = round(float(np.quantile(x, 1 / 3)), 2)
    return full, full.assign(x=[f"<{limit}" if each < limit else f"{each:.4f}" for each in x])


def slope(table: pd.DataFrame, scale: Callable[[Any], Any] = np.log) -> float:
    design = np.column_stack([scale(table["x"].astype(float)), table["age"], np.ones(len(table))])
    return float(np.linalg.lstsq(design, table["y"])[0][0])


def limits(repetitions: int) -> None:
    ratios = []
    for seed in range(repetitions // 5):
        full, table = below_limit(seed)
        draws = vadfast.fit(table, seed=seed).draw(table, n=10)
        ratios.append([np.mean([slope(t, f) for t in draws]) / slope(full, f) for f in (np.log, np.asarray)])
    for name, own in zip(("log x", "x"), np.transpose(ratios), strict=True):
        print(f"slope on {name}, over the full data's: {own.mean():.3f} ± {own.std() / len(own) ** 0.5:.3f}")


def cost(_: int) -> None:
    random = np.random.default_rng(0)
    z = random.normal(size=(2000, 8)) @ random.normal(size=(8, 1000)) + random.normal(size=(2000, 1000))
    z = z / 3 + random.normal(0, 2, 1000)
    for name, table in {"numbers": z, "counts": random.poisson(np.exp(z.clip(max=3) / 2)) * 1.0}.items():
        table[random.random(table.shape) < 0.2] = np.nan
        seconds = []
        for finds in (False, True):
            start = time.process_time()
            vadfast.fit(table, find_rules=finds)
            seconds.append(time.process_time() - start)
        print(f"2,000 x 1,000 {name}: {seconds[1]:.1f} CPU s, and {seconds[0]:.1f} with find_rules=False")


def main() -> None:
    parts = {"false": false_rules, "limits": limits, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repetitions", type=int, default=100)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.repetitions)


if __name__ == "__main__":
    main()
