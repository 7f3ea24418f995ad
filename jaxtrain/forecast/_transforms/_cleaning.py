"""The transforms that come first, and that learn nothing."""

from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._transforms._holidays import HolidayCovariate
from jaxtrain.forecast._transforms._outlier_rule import Found
from jaxtrain.forecast._transforms._outliers import Outliers
from jaxtrain.forecast._transforms._transform import Transform


class OutliersUnlessKept(Outliers):
    """Leaves a panel alone that was read with `outliers="keep"`."""

    def _find(self, panel: Panel, origins: Origins) -> list[Found]:
        if panel.schema.get("outliers") == "keep":
            return []
        return super()._find(panel, origins)


def cleaning(season: int, holidays: str | None) -> tuple[Transform, ...]:
    """The holidays are marked first, since one may explain what looks like an outlier."""
    if holidays is None:
        return (OutliersUnlessKept(season),)
    return HolidayCovariate(holidays), OutliersUnlessKept(season)


def cleaned(panel: Panel, season: int, holidays: str | None) -> Panel:
    """Return the series that transforms are fitted to, and that validation scores against."""
    for transform in cleaning(season, holidays):
        panel, _ = transform.apply(panel)
    return panel
