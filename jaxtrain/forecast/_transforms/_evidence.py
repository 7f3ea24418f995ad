"""Ways to tell a few real effects from chance, where many are tried.

A unit is a series, or all series together. No unit's result depends on another's data.
"""

import numpy as np
import pandas as pd

_CLEAR = 3  # In standard errors.
_CLEAR_AMONG_MANY = 4  # A unit with no column so clear has no effects.
_ROUNDS = 20


def chances_of_being_real(squares: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Return the probability that each effect is not 0, from the square of its z-score.

    This is empirical Bayes with a heavy-tailed prior (Johnstone and Silverman, 2004). The share of
    real effects is estimated in each family, so one among many that show nothing needs more proof.
    """
    squares = np.clip(squares, 1e-6, 100)
    ratios = np.expm1(squares / 2) / squares
    counts = np.bincount(families) + 1  # One more, which is 0, keeps a small family doubtful.
    chances = np.full(len(squares), 0.5)
    for _ in range(_ROUNDS):
        share = (np.bincount(families, chances) / counts)[families]
        chances = share * ratios / (share * ratios + 1 - share)
    return chances


def agrees_with_median(effects: np.ndarray, errors: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Whether each effect is within chance of its family's median, of two the one nearer to 0."""
    grouped = pd.Series(effects).groupby(families)
    low, high = (grouped.transform("quantile", 0.5, x).to_numpy() for x in ("lower", "higher"))
    return np.abs(effects - np.clip(0, low, high)) <= _CLEAR * errors


def sparse_regression(
    terms: pd.DataFrame, rows: np.ndarray, columns: np.ndarray, units: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Return the coefficient of each entry's column, or 0 where the others leave it no clear part.

    This is adaptive ridge regression (Frommlet and Nuel, 2016). All arguments have one length.

    Args:
        terms: An entry's `scale` is its value. `excess` is its row's target, with a `variance`.
        rows: Numbers each entry's row.
        columns: Numbers each entry's column.
        units: Numbers each entry's unit. Two units share no row and no column.
        prior: Of columns that fit equally well, the one with the larger prior variance is kept.
    """
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    scale = terms["scale"].to_numpy()
    variance = terms["variance"].where(scale != 0).groupby(units).transform("mean")
    precision = 1 / (variance.fillna(1).to_numpy() + 1e-8)
    moments = np.bincount(columns, scale * precision * terms["excess"])
    is_clear = moments**2 > _CLEAR_AMONG_MANY**2 * np.bincount(columns, scale**2 * precision)
    is_tried = np.bincount(units, is_clear[columns])[units] > 0
    design = sparse.csc_array((scale * np.sqrt(precision), (rows, columns)))
    kept, firsts = np.unique(columns[is_tried], return_index=True)
    gram = design[:, kept].T @ design[:, kept]
    spreads, effects = np.sqrt(prior[is_tried][firsts]), np.zeros(len(moments))
    # The penalty rises until it leaves only clear effects, and is then lifted from those.
    for penalty in [*np.linspace(0.3, _CLEAR / 2, _ROUNDS), *[_CLEAR / 2] * 8, 0.1, 1]:
        is_left = spreads**2 * gram.diagonal() > 1e-3
        kept, spreads, gram = kept[is_left], spreads[is_left], gram[is_left][:, is_left]
        effects[:] = 0
        if not len(kept):
            break
        scaling = sparse.diags_array(spreads)
        system = scaling @ gram @ scaling + sparse.eye_array(len(kept))
        effects[kept] = spreads * spsolve(system.tocsc(), spreads * moments[kept])
        spreads = np.abs(effects[kept]) / penalty
    return effects[columns]
