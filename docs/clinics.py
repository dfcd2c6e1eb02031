"""Writes the second tutorial's three simulated clinics into `clinics/`, and prints the true risks."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

CLINICS = {"harbour": (1200, 0.3), "hill": (900, -0.3), "market": (700, 0.0)}  # patients, and log odds of prescribing


def clinic(patients: int, prescribing: float, random: np.random.Generator, plan: int | None = None) -> pd.DataFrame:
    """A row for each patient and half year. Under a `plan`, everyone has that treatment and nobody leaves."""
    age, m, bmi = random.normal((62, 1.7, 28), (11, 0.09, 4), (patients, 3)).T
    fixed = {"patient": np.arange(patients), "age": age.round(), "kg": (bmi * m * m).round(), "m": m.round(2)}
    fixed["sex"] = random.choice(["female", "male"], patients)
    high, treated, here, rows = random.normal(size=patients), np.zeros(patients), np.ones(patients, bool), []
    for month in range(0, 36, 6):
        high = 0.6 * high - 0.5 * treated + 0.02 * (age - 62) + 0.04 * (bmi - 28) + 0.7 * random.normal(size=patients)
        odds = prescribing + 0.5 * high + 2 * (2 * treated - 1) * (month > 0)
        treated = 1 * (random.random(patients) < expit(odds)) if plan is None else np.full(patients, plan)
        stroke = 1 * (random.random(patients) < expit(-3.2 + 0.6 * high - 0.2 * treated + 0.03 * (age - 62)))
        visit = {"month": month, "pressure": (145 + 15 * high).round(), "treated": treated, "had_stroke": stroke}
        rows.append(pd.DataFrame(fixed | visit)[here])
        here = here & (stroke == 0) & ((random.random(patients) > expit(-3 + 0.5 * high)) | (plan is not None))
    return pd.concat(rows).sort_values(["patient", "month"])


if __name__ == "__main__":
    (folder := Path("clinics")).mkdir()
    random = np.random.default_rng(1)
    for name, (patients, prescribing) in CLINICS.items():
        clinic(patients, prescribing, random).to_csv(folder / f"{name}.csv", index=False)
    for plan, words in enumerate(("never", "always")):
        risk = clinic(200_000, 0, random, plan).query("age >= 45").groupby("patient").had_stroke.max().mean()
        print(f"True risk of a stroke within three years, if {words} treated: {risk:.3f}")
