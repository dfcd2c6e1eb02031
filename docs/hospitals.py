"""Writes the tutorial's four simulated hospitals into `hospitals/`, and prints the true effects."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

# The patients, their mean age, the log odds of prescribing, and the log of the death rate.
HOSPITALS = {
    "north": (1400, 62, -0.9, -0.3),
    "south": (1000, 70, 0.8, 0.3),
    "east": (700, 66, 0.0, 0.0),
    "west": (300, 64, -0.4, -0.1),
}
YEAR = 365


def hospital(name: str, random: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Its table, and each patient's true risks without the drug and with it."""
    rows, mean_age, prescribing, mortality = HOSPITALS[name]
    age, female = random.normal(mean_age, 9, rows).round(), random.random(rows) < 0.48
    diabetes = random.random(rows) < expit(-1.2 + 0.04 * (age - 65))
    severity = random.normal(5 + 0.05 * (age - 65) + 0.8 * diabetes, 1.5).round(1)
    drug = random.random(rows) < expit(prescribing + 0.5 * (severity - 5) + 0.4 * diabetes - 0.2)
    frailty = mortality + 0.03 * (age - 65) + 0.3 * (severity - 5) + 0.3 * diabetes - 0.2 * female
    rates = np.exp(frailty + np.array([[0.0], [-0.5]])) / (3.5 * YEAR)
    bleeding = expit(-2.6 + 0.03 * (age - 65) + np.array([[0], [1]]) * (0.3 + 0.9 * female))
    death = random.exponential(1 / np.where(drug, rates[1], rates[0]))
    last_seen = random.uniform(0.5 * YEAR, 3 * YEAR, rows)
    table = {
        "age": age.astype(int),
        "sex": np.where(female, "female", "male"),
        "diabetes": np.where(diabetes, "yes", "no"),
        "severity": severity,
        "drug": np.where(drug, "yes", "no"),
        "bleeding": np.where(random.random(rows) < np.where(drug, bleeding[1], bleeding[0]), "yes", "no"),
        "days": np.ceil(np.minimum(death, last_seen)).astype(int),
        "died": (death <= last_seen).astype(int),
    }
    risks = np.vstack([1 - np.exp(-YEAR * rates), bleeding]).T
    return pd.DataFrame(table), pd.DataFrame(risks, columns=["death_0", "death_1", "bleeding_0", "bleeding_1"])


if __name__ == "__main__":
    (folder := Path("hospitals")).mkdir()
    random, truths = np.random.default_rng(0), []
    for name in HOSPITALS:
        table, truth = hospital(name, random)
        table.to_csv(folder / f"{name}.csv", index=False)
        truths.append(truth)
    risk = pd.concat(truths).mean()
    print(f"True difference in the risk of death within a year: {risk.death_1 - risk.death_0:.3f}")
    print(f"True ratio of the risks of bleeding: {risk.bleeding_1 / risk.bleeding_0:.2f}")
