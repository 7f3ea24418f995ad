import numpy as np
import pandas as pd
import pytest

from jaxtrain import JaxtrainError
from jaxtrain.forecast._io._following import read_following
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._series._frequency import Frequency


def clock_of(times, **options):
    return read_panel(pd.DataFrame({"ds": times, "y": 20.5}), DataOptions(**options)).clock


def following(clock, positions, series=0):
    return clock.format(clock.times(np.full(len(positions), series), np.array(positions)))


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize(
    ("alias", "freq", "season"),
    [
        ("10s", "10s", 8640),
        ("15min", "15min", 96),
        ("h", "h", 24),
        ("5h", "5h", 1),
        ("D", "D", 7),
        ("3D", "3D", 1),
        ("B", "B", 5),
        ("W-SAT", "W-SAT", 52),
        ("4W-MON", "4W-MON", 13),
        ("MS", "MS", 12),
        ("ME", "ME", 12),
        ("2MS", "2MS", 6),
        ("QE", "QE", 4),
        ("YS", "YS", 1),
        ("YE-FEB", "YE", 1),
    ],
)
def test_the_clock_continues_as_pandas_does(alias, freq, season, zone):
    expected = pd.date_range("2021-03-27", periods=30, freq=alias, tz=zone)
    clock = clock_of(expected[3:20].delete(9))
    assert (clock.freq, clock.season) == (freq, season)
    series, positions = np.zeros(30, int), np.arange(-3, 27)
    assert list(clock.times(series, positions)) == list(expected)
    assert list(clock.positions(series, expected)) == list(positions)
    assert list(clock.positions(series, expected - pd.Timedelta("1s"))) == list(positions - 1)
    assert clock_of(expected[:1], freq=freq).step == clock.step


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["2023-11-15", "2023-12-15"], ["2024-01-15", "2024-02-15", "2024-03-15"]),
        (["2023-11-30", "2023-12-30"], ["2024-01-30", "2024-02-29", "2024-03-30"]),
        (["2023-02-28", "2023-03-30"], ["2023-04-30", "2023-05-30", "2023-06-30"]),
        (["2023-06-30", "2023-09-30"], ["2023-12-31", "2024-03-31", "2024-06-30"]),
        ([10, 15], ["20", "25", "30"]),
    ],
)
def test_a_series_keeps_its_own_anchor(times, expected):
    assert following(clock_of(times), [2, 3, 4]) == expected


@pytest.mark.parametrize("freq", ["MS", "ME", "QS", "QE", "YE"])
def test_first_and_last_working_days_may_stand_for_their_months(freq):
    working, plain = (pd.date_range("2019", periods=20, freq=x) for x in (f"B{freq}", freq))
    frame = pd.DataFrame({"ds": working, "y": range(20)})
    remembered = {"freq": freq}
    for panel in (
        read_panel(frame[2:14], DataOptions(freq=freq)),
        read_panel(frame[2:14], remembered=remembered),
    ):
        assert (panel.clock.freq, list(panel.values)) == (freq, list(range(2, 14)))
        assert following(panel.clock, range(18)) == list(plain[2:].astype(str))
        assert list(read_following(frame[14:], panel, want="target").values) == [*range(14, 20)]


# fmt: off
ALIASES = [
    "B", "2B", "C", "D", "W", "W-WED", "ME", "MS", "SME", "SMS", "SME-10", "BME", "BMS", "CBME",
    "CBMS", "QE", "QS-FEB", "BQE", "BQS", "BQE-JAN", "YE", "YS", "BYE", "BYS-JUL", "h", "bh", "cbh",
    "2bh", "min", "1h30min", "1.5h", "s", "ms", "us", "2000ns", "WOM-3FRI", "LWOM-THU",
    "RE-N-JAN-SAT", "REQ-L-DEC-SAT-1",
]
# fmt: on


@pytest.mark.parametrize("alias", ALIASES)
def test_each_of_pandas_frequencies_continues_as_it_does_there(alias):
    if alias.startswith("LWOM") and pd.__version__ < "3":
        pytest.skip("This pandas has no such alias.")
    expected = pd.date_range("1995-03-27", periods=40, freq=alias).as_unit("us")
    clock = clock_of(expected[3:30].delete(9), freq=alias)
    series, positions = np.zeros(40, int), np.arange(-3, 37)
    assert list(clock.times(series, positions)) == list(expected)
    assert list(clock.positions(series, expected)) == list(positions)
    assert Frequency.parse(clock.freq) == clock.step


@pytest.mark.parametrize(
    ("alias", "season"),
    [("BME", 12), ("BMS", 12), ("BQS", 4), ("SME", 24), ("SMS", 24), ("bh", 8), ("WOM-3FRI", 12)],
)
def test_uneven_steps_show_their_rule(alias, season):
    expected = pd.date_range("2021-01-01", periods=60, freq=alias)
    clock = clock_of(expected[:50])
    assert list(clock.times(np.zeros(60, int), np.arange(60))) == list(expected)
    assert clock.season == season


def test_a_holiday_does_not_take_a_last_business_day_off_its_grid():
    clock = clock_of(["2024-03-28", "2024-04-30", "2024-05-31"], freq="BME")
    assert following(clock, [0, 3]) == ["2024-03-29", "2024-06-28"]


def test_holidays_may_move_a_working_day_further_from_the_edge():
    assert clock_of(["2023-12-01", "2024-01-02", "2024-02-01"]).freq == "MS"
    assert clock_of(["2024-01-31", "2024-02-29", "2024-03-28"]).freq == "ME"
    assert clock_of(["2024-01-02", "2024-01-03", "2024-01-04"]).freq == "D"
    with pytest.raises(JaxtrainError, match="2024-03-12 is not on the series' grid"):
        clock_of(["2023-12-01", "2024-01-01", "2024-02-01", "2024-03-12"])


def test_sparse_days_are_read_as_days_with_a_warning(caplog):
    days = pd.Timestamp("2024") + pd.to_timedelta(np.cumsum([14, 15, 9] * 8), "D")
    assert clock_of(days).freq == "D"
    assert "only 8% of the steps of D have a row" in caplog.text


def test_weekly_series_may_fall_on_different_days():
    days = ["2024-03-04", "2024-03-11", "2024-03-06", "2024-03-13"]
    clock = read_panel(pd.DataFrame({"unique_id": list("aabb"), "ds": days, "y": 1})).clock
    assert clock.freq == "W"
    assert following(clock, [2], series=1) == ["2024-03-20"]


def test_mixed_offsets_are_absolute_by_the_hour_and_wall_clock_by_the_day():
    hours = clock_of(["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"])
    assert following(hours, [2]) == ["2024-03-31T04:00:00+02:00"]
    days = clock_of(["2024-03-31T00:00+01:00", "2024-04-01T00:00+02:00"])
    assert following(days, [0, 2]) == ["2024-03-31", "2024-04-02"]


def test_a_sparse_series_gets_the_step_that_fits_every_gap():
    assert clock_of(["2024-03-01", "2024-03-03", "2024-03-05", "2024-03-08"]).freq == "D"


def test_undated_series_count_from_one_and_may_state_a_frequency():
    clock = read_panel(np.ones(3), DataOptions(freq="hourly")).clock
    assert (clock.dated, clock.freq, clock.season, clock.seconds) == (False, "h", 24, None)
    assert following(clock, [0, 3]) == ["1", "4"]


@pytest.mark.parametrize(
    ("names", "seconds"),
    [
        ("H h 1H hourly 60T 60min", 3600),
        ("30T half_hourly 30_minutes", 1800),
        ("W W-SAT weekly 7D", 604800),
        ("M ME MS monthly", 2629800),
        ("A Y YS A-DEC yearly 4Q", 31557600),
        ("ms L", 0.001),
        ("BM BME bm", 2629800),
        ("SM SME", 1314900),
        ("BH bh", 3600),
    ],
)
def test_old_and_new_names_mean_the_same(names, seconds):
    assert {Frequency.parse(name).seconds for name in names.split()} == {seconds}


@pytest.mark.parametrize("name", ["", "15m", "0h", "fortnight"])
def test_an_unknown_frequency_is_refused(name):
    with pytest.raises(JaxtrainError, match="not a frequency"):
        DataOptions(freq=name)
