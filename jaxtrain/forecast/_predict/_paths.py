"""How many sample paths are drawn, and how many may be."""

from jaxtrain._base import check_limit, check_memory, check_seed

PATHS, MOST_PATHS = 100, 1_000_000
_BYTES_A_DRAWN_VALUE, _BYTES_A_PATH = 24, 2000


def check_draws(paths: int, seed: int) -> None:
    check_limit("paths", paths, MOST_PATHS)
    check_seed(seed)


def check_paths_fit(paths: int, series: int, horizon: int) -> None:
    """`series` is how many have their paths kept at once."""
    check_memory(
        paths * (_BYTES_A_PATH + _BYTES_A_DRAWN_VALUE * series * horizon),
        f"{paths:,} sample paths",
        "Ask for fewer with --samples or --paths, or give fewer series.",
    )
