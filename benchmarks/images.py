"""Effects through an image, and generated pictures, on families of pictures whose classes are known."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pandas as pd
import torch
from scipy import linalg, ndimage
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks.harness import Bench, main, show
from fedcm_lightning.data.drawn import draw_shape, scan_example

Family = Callable[[int, np.random.Generator], np.ndarray]

GRAPH, TYPES = "X -> I -> Y\nX <-> Y", "dataset.types={I:image}"
MODEL, CLASSES = scan_example(), 4
DRAWS = 4000


@cache
def handwriting() -> list[np.ndarray]:
    digits = load_digits()
    return [ndimage.zoom(digits.images[digits.target == each] / 16, (1, 3, 3), order=1) for each in (3, 8, 1, 9)]


def digits(label: int, random: np.random.Generator) -> np.ndarray:
    """A handwritten 3, 8, 1 or 9 of scikit-learn (Alpaydin and Kaynak), enlarged and moved, at 28 pixels."""
    margins = [(each, 4 - each) for each in random.integers(5, size=2)]
    return np.pad(random.choice(handwriting()[label]), margins) + random.normal(0, 0.05, (28, 28))


def stripes(label: int, random: np.random.Generator) -> np.ndarray:
    """At one of four angles, in any colour, width and phase, at 24 pixels."""
    angle, (down, across) = label * np.pi / 4 + random.normal(0, 0.08), np.mgrid[:24, :24]
    wave = np.sin((down * np.cos(angle) + across * np.sin(angle)) * random.uniform(0.6, 0.9) + random.uniform(0, 7))
    return (0.5 + 0.4 * wave[..., None]) * random.uniform(0.3, 1, 3) + random.normal(0, 0.05, (24, 24, 3))


def lesions(label: int, random: np.random.Generator) -> np.ndarray:
    """Clouds, with no spot or one of three sizes anywhere on them, at 32 pixels."""
    clouds = 0.35 + 1.2 * ndimage.gaussian_filter(random.normal(size=(32, 32)), 4) + random.normal(0, 0.04, (32, 32))
    return clouds + 0.4 * (np.hypot(*(np.mgrid[:32, :32] - random.uniform(7, 25, (2, 1, 1)))) < (0, 2, 3.2, 4.5)[label])


FAMILIES: dict[str, Family] = {"shapes": draw_shape, "digits": digits, "stripes": stripes, "lesions": lesions}


def drawn(family: Family, labels: Sequence[int], seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [np.rint(255 * family(label, random).clip(0, 1)).astype(np.uint8) for label in labels]


def as_tensor(pictures: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack([np.atleast_3d(each) for each in pictures])).permute(0, 3, 1, 2) / 127.5 - 1


@cache
def judge(family: Family) -> nn.Sequential:
    """A classifier that learns the true classes from real pictures of its own."""
    torch.manual_seed(0)
    labels = torch.arange(6000) % CLASSES
    pictures = as_tensor(drawn(family, labels.tolist(), seed=10**6))
    layers = (nn.Conv2d(pictures.shape[1], 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU())
    pooled = (nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    network = nn.Sequential(*layers, *pooled, nn.Linear(32, CLASSES)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for rows in torch.randint(len(labels), (600, 48)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(pictures[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def frechet(family: Family, real: Sequence[np.ndarray], generated: Sequence[np.ndarray]) -> float:
    """The Fréchet distance in the judge's last hidden layer, over the real pictures' total variance there."""
    a, b = (judge(family)[:-1](as_tensor(each)).double().numpy() for each in (real, generated))
    first, second = np.cov(a.T), np.cov(b.T)
    overlap = np.sqrt(linalg.eigvals(first @ second).real.clip(0)).sum()
    return (np.square(a.mean(0) - b.mean(0)).sum() + first.trace() + second.trace() - 2 * overlap) / first.trace()


def nearest(real: Sequence[np.ndarray], generated: Sequence[np.ndarray]) -> float:
    """The mean distance in pixels from a real picture to the nearest generated one. Copying doesn't shrink it."""
    a, b = (as_tensor(each).flatten(1) for each in (real, generated))
    return float(torch.cdist(a, b).amin(1).mean()) / a.shape[1] ** 0.5


def rows_of(family: Family, rows: int, seed: int) -> pd.DataFrame:
    table = MODEL.sample(rows, seed)
    return table.assign(I=drawn(family, table["I"], seed))


def front_door(name: str) -> Callable[[Bench], None]:
    def case(bench: Bench) -> None:
        family = FAMILIES[name]
        for seed in bench.seeds(1):
            table, started = rows_of(family, 4500, seed), time.process_time()
            run = bench.fit(table, GRAPH, 3, [TYPES], seed=seed)
            seconds, effect, errors = time.process_time() - started, run.effect("X", "Y"), []
            for x in (0, 1):
                read = judge(family)(as_tensor(run.sample(DRAWS, {"X": x}, seed=x)["I"])).argmax(1)
                errors.append(np.bincount(read, minlength=CLASSES) / DRAWS - MODEL.tables["I"][x])
            show(
                name,
                effect=effect.estimate,
                interval=effect.interval or (),
                truth=MODEL.effect("X", "Y"),
                naive=table.groupby("X")["Y"].mean().diff().iloc[1],
                worst_class_share=np.abs(errors).max(),
                cpu_seconds=round(seconds),
                warnings=len(effect.warnings),
            )

    return case


def small_sites(name: str) -> Callable[[Bench], None]:
    def case(bench: Bench) -> None:
        family = FAMILIES[name]
        for seed in bench.seeds(1):
            table, fresh = rows_of(family, 1000, seed), rows_of(family, 2000, 10**5)["I"]
            drawings = {"all real": [table["I"]], "100 real": [table["I"][i : i + 100] for i in range(0, 1000, 100)]}
            for label, share in (("shared", ["I"]), ("nofl", [])):
                run = bench.fit(table, GRAPH, 10, [TYPES], share=share, seed=seed)
                drawings[label] = [run.sample(1000, site=site, seed=0)["I"] for site in run.sites]
            for label, sites in drawings.items():
                show(
                    f"{name}, 10 sites of 100, {label}",
                    frechet=np.mean([frechet(family, fresh, each) for each in sites]),
                    nearest=np.mean([nearest(fresh, each) for each in sites]),
                )

    return case


if __name__ == "__main__":
    cases = {name: front_door(name) for name in FAMILIES}
    main(__doc__, cases | {f"small_{name}": small_sites(name) for name in ("shapes", "digits")})
