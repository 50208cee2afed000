import numpy as np
import pandas as pd
import pytest

from tests.readers.samples import loader, with_times

load = pytest.fixture(loader, name="load")
MONTHS = pd.date_range("2019-09-01", periods=18, freq="MS")
QUARTERS = pd.date_range("1969-04-01", periods=9, freq="QS")
WEEKS = pd.date_range("2020-12-07", periods=8, freq="7D")
DAYS = pd.date_range("2023-12-20", periods=30)
HOURS = pd.date_range("2024-01-31 20:00", periods=30, freq="h")


def spelt(dates, form):
    return [date.strftime(form.replace("%q", str(date.quarter))) for date in dates]


def times(load, texts, **options):
    return load(with_times(*texts), **options)[0].index.get_level_values(1).tolist()


PLAIN = {
    **dict.fromkeys(["%Y%m", "%Y.%m", "%Y-%m", "%Y/%m", "%m/%Y", "%m.%Y", "%YM%m"], MONTHS),
    **dict.fromkeys(["%Y %b", "%b %Y", "%B %Y", "%b-%y", "%Y-%b", "%Y\u5e74%m\u6708"], MONTHS),
    **dict.fromkeys(["%Y Q%q", "%YQ%q", "%Y-q%q", "Q%q %Y", "%qQ%Y", "Q%q/%y"], QUARTERS),
    **dict.fromkeys(["%Y Qtr%q", "%Y Quarter %q"], QUARTERS),
    **dict.fromkeys(["%Y%m%d.%H", "%Y%m%d.%H%M", "%Y%m%d%H%M%S000"], HOURS),
    **dict.fromkeys(["%G-W%V", "%GW%V", "%G W%V", "%G-W%V-%u", "Week %V %G"], WEEKS),
    **dict.fromkeys(["%Y%m%d", "%d%b%Y", "%d-%b-%y", "%A, %B %d, %Y", "%Y/%m/%d"], DAYS),
    **dict.fromkeys(["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S"], HOURS),
    **dict.fromkeys(["%Y-%m-%d %H:%M:%S UTC", "%a, %d %b %Y %H:%M:%S GMT"], HOURS),
    **dict.fromkeys(
        ["%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S,%f", "%d/%m/%Y %H:%M +0000"], HOURS
    ),
}


@pytest.mark.parametrize("form", PLAIN)
def test_what_reads_one_way_is_a_date(load, form):
    assert times(load, spelt(PLAIN[form], form)) == PLAIN[form].tolist()


@pytest.mark.parametrize(
    ("form", "dates"),
    [
        ("%Y%q", QUARTERS),
        ("%Y.%q", QUARTERS),
        ("%G%V", WEEKS),
        ("%Y%j", DAYS),
        ("%y%m%d", DAYS),
        ("%d%m%Y", DAYS),
        ("%y%m", MONTHS),
        ("%m%y", MONTHS),
        ("%m%d%y", DAYS + pd.Timedelta(days=60)),
        ("%y%m%d%H", HOURS),
        ("%y%m%d%H%M", HOURS),
        ("%d%m%Y%H", HOURS),
        ("%H%M", pd.date_range("1900-01-01 09:00", periods=12, freq="15min")),
    ],
)
def test_numbers_that_may_be_dates_are_not_guessed(load, form, dates):
    texts, form = [text.lstrip("0") for text in spelt(dates, form)], form.replace("%G", "%Y")
    with pytest.raises(ValueError, match=f"packed dates. Pass --date-format '{form}'"):
        times(load, texts)
    assert times(load, texts, date_format=form) == dates.tolist()
    assert times(load, texts, date_format="number") == sorted(map(float, texts))


@pytest.mark.parametrize(
    "numbers",
    [
        range(1885, 1963),
        range(0, 2000, 10),
        range(199_990, 200_100),
        range(1_701_010_100, 1_701_010_110),
        np.arange(1970, 1975, 0.25),
        np.arange(1949, 1952, 1 / 12).round(2),
    ],
)
def test_other_numbers_stay_numbers(load, numbers):
    assert times(load, numbers) == list(numbers)


def test_packed_months_that_a_spreadsheet_or_parquet_took_for_numbers(load):
    numbers = MONTHS.year + MONTHS.month / 100
    assert times(load, [f"{number:g}" for number in numbers]) == MONTHS.tolist()
    for column in (numbers, 100 * MONTHS.year + MONTHS.month, MONTHS.date, MONTHS.to_period()):
        table = pd.DataFrame({"date": column, "x": 0.5}).to_parquet()
        assert load(table, ".parquet", unlabelled=True)[0].loc["1"].index.tolist() == list(MONTHS)


def test_a_spreadsheets_serial_numbers_are_dates_in_a_column_of_that_name(load):
    assert times(load, [45_322, 45_322.75]) == [pd.Timestamp(2024, 1, 31, h) for h in (0, 18)]
    assert load(with_times(45_322).replace("date", "time"))[0].index.tolist() == [("a", 45_322)]


def test_months_without_their_zero_and_pandas_weeks(load):
    assert times(load, [f"{date.year}{date.month}" for date in MONTHS]) == MONTHS.tolist()
    assert times(load, WEEKS.to_period("W")) == WEEKS.tolist()


def test_two_digit_years_are_in_the_past(load):
    years = pd.date_range("1960-01-31", periods=20, freq="12ME")
    assert times(load, spelt(years, "%d %b %y")) == years.tolist()


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["Jan-18", "Jan-19", "Jan-20"], "ambiguous.*'%b-%y' or .*'%b-%d'"),
        (["1-01", "1-02", "2-01"], "line 2: the time '1-01'"),
        (["2020Q4", "2020Q5"], "line 3: the time '2020Q5'"),
        (["2021-W52", "2021-W53"], "line 3: the time '2021-W53'"),
        ([*spelt(MONTHS, "%Y%m"), "202013"], "packed dates"),
        *((spelt(QUARTERS, form), "no months") for form in ("%Y-%q", "%Y:%q", "%YT%q", "%Y0%q")),
        (["2000H1", "2000H2", "2001H1"], "no months"),
        (["2000/01", "2001/02", "2002/03"], "no months"),
        (["31 Jan 39", "31 Jan 42"], "either century"),
    ],
)
def test_doubtful_dates_are_refused(load, texts, message):
    with pytest.raises(ValueError, match=message):
        times(load, texts)


@pytest.mark.parametrize(
    ("names", "form", "dates"),
    [
        ("Date,Time", "%d/%m/%Y,%H:%M:%S", HOURS),
        ("Year,Month", "%Y,%b", MONTHS),
        ("year,month,day,hour", "%Y,%m,%d,%H", HOURS),
    ],
)
def test_a_time_may_be_spread_over_columns(load, names, form, dates):
    X, _ = load(f"{names},x\n" + "".join(f"{t},5\n" for t in spelt(dates, form)), unlabelled=True)
    assert (X.loc["1"].index.tolist(), list(X)) == (dates.tolist(), ["x"])
