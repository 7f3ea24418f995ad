"""The transforms that come first, and that learn nothing."""

from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._transforms._holidays import HolidayCovariate
from jaxtrain.forecast._transforms._outliers import Outliers
from jaxtrain.forecast._transforms._transform import Transform


def cleaning(season: int, holidays: str | None) -> tuple[Transform, ...]:
    """The holidays are marked first, since one may explain what looks like an outlier."""
    if holidays is None:
        return (Outliers(season),)
    return HolidayCovariate(holidays), Outliers(season)


def cleaned(panel: Panel, season: int, holidays: str | None) -> Panel:
    """Return the series that transforms are fitted to, and that validation scores against."""
    for transform in cleaning(season, holidays):
        panel, _ = transform.apply(panel)
    return panel
