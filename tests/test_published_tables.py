"""Tables as papers, workbooks and PK-DB hold them."""

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats
from test_read_measurements import outside, read

import jaxuq as uq

# Twelve readings at each of two times, from which every summary below is computed.
READINGS = np.random.default_rng(0).lognormal([2.0, 0.5], 0.3, (12, 2))
LOGS = np.log(READINGS)
MEAN, SD = READINGS.mean(0), READINGS.std(0, ddof=1)
NUMBERS = {
    "mean": MEAN,
    "sd": SD,
    "sem": stats.sem(READINGS),
    "cv": 100 * SD / MEAN,
    "fraction": SD / MEAN,
    "gm": stats.gmean(READINGS),
    "gsd": stats.gstd(READINGS),
    "gcv": 100 * np.sqrt(np.expm1(LOGS.var(0, ddof=1))),
}
NUMBERS["low"], NUMBERS["high"] = stats.t.interval(0.95, 11, MEAN, stats.sem(READINGS))
NUMBERS["half"] = NUMBERS["high"] - MEAN
NUMBERS["glow"], NUMBERS["ghigh"] = np.exp(stats.t.interval(0.9, 11, LOGS.mean(0), stats.sem(LOGS)))
NUMBERS["q1"], NUMBERS["median"], NUMBERS["q3"] = np.quantile(READINGS, [0.25, 0.5, 0.75], 0)


def printed(header, row, above="", below=""):
    cells = [{name: f"{values[i]:.6f}" for name, values in NUMBERS.items()} for i in range(2)]
    rows = [f"{time}\t{row.format(**each)}" for time, each in zip((1, 8), cells, strict=True)]
    return "\n".join([above, f"Time (h)\t{header}", *rows, below]).replace("|", "\t")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (printed("Conc (ng/mL), mean ± SD|n", "{mean} ± {sd}|12"), {}),
        (printed("Mean (SD)", "{mean} ({sd})*"), {"n": 12}),
        (printed("Conc (n = 12)", "{mean}+/-{sem}"), {"caption": "mean ± SEM"}),
        (printed("Conc", "{mean} ± {sem}", above="Table 2. Means ± s.e.m., n = 12"), {}),
        (printed("Conc", "{mean} ± {sd} (n=12)", below="Values are mean ± SD."), {}),
        (printed("Conc|Weight", "{mean} ± {sd}|70 ± 5"), {"value": "Conc", "caption": "SD, n=12"}),
        (printed("Mean|SD|Weight|n", "{mean}|{sd}|70 ± 5|12"), {}),
        (printed("Mean (CV%)|N", "{mean} ({cv}%)|12"), {}),
        (printed("Mean|CV (%)|N", "{mean}|{cv}|12"), {}),
        (printed("conc_mean|conc_cv|conc_n", "{mean}|{fraction}|12"), {}),
        (printed("Mean|%RSD|N", "{mean}|{cv} %|12"), {}),
        (printed("Mean (95% CI)|n", "{mean} ({low}–{high})|12"), {}),
        (printed("Mean (95% CI)|n", "{mean} [{low}; {high}]|12").replace(".", ","), {}),
        (printed("Mean ± 95% CI|n", "{mean} ± {half}|12"), {}),
        (printed("Mean|95% CI|n", "{mean}|({low} to {high})|12"), {}),
        (printed("Mean|Lower 95% CI of mean|Upper 95% CI of mean|n", "{mean}|{low}|{high}|12"), {}),
        (printed("mean|ci_lower|ci_upper|n", "{mean}|{low}|{high}|12"), {"caption": "95% CI"}),
        (
            printed("a|b|c|n", "{mean}|{low}|{high}|12"),
            {"mean": "a", "sd": ["b", "c"], "caption": "mean (95% CI)"},
        ),
        (printed("n|Geo mean|Geo CV%|Mean|SD|Median", "12|{gm}|{gcv}|{mean}|{sd}|{median}"), {}),
    ],
)
def test_every_way_of_printing_a_mean_gives_the_readings_own_sd(text, options):
    summary = read(text, **options)
    np.testing.assert_allclose(summary.target, [*MEAN, *SD**2], rtol=1e-4)
    assert summary.n.tolist() == [12, 12] and [row.time for row in summary.rows] == [1, 8]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (printed("Geometric mean|Geometric SD", "{gm}|{gsd}"), {}),
        (printed("Conc, geometric mean (CV%)", "{gm} ({gcv})"), {}),
        (printed("gMean|gCV [%]", "{gm}|{gcv}"), {}),
        (printed("GM (90% CI)", "{gm} ({glow}-{ghigh})"), {}),
        (printed("Mean|CV%", "{gm}|{gcv}", above="Geometric means of the concentration"), {}),
        (printed("Conc", "{gm} ({gsd})"), {"caption": "geometric mean (geometric SD)"}),
        (printed("Mean|SD|Geo mean|Geo CV%", "{mean}|{sd}|{gm}|{gcv}"), {"mean": "Geo mean"}),
    ],
)
def test_geometric_means_are_averages_of_logarithms(text, options):
    summary = read(text, n=12, **options).by_position()
    np.testing.assert_allclose(summary.target, [*LOGS.mean(0), *LOGS.var(0, ddof=1)], rtol=1e-4)
    columns = np.asarray(summary.features(READINGS))
    np.testing.assert_allclose(columns.mean(0), [*LOGS.mean(0), *LOGS.var(0)], rtol=1e-4)
    assert summary.labels[0].startswith("mean of log ") and f"{NUMBERS['gm'][0]:.4g}" in str(
        summary
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (printed("Median (IQR)", "{median} ({q1}–{q3})"), {}),
        (printed("Conc, median [Q1, Q3]", "{median} [{q1}, {q3}]"), {}),
        (printed("Q1|Median|Q3", "{q1}|{median}|{q3}"), {}),
        (printed("25%|50%|75%", "{q1}|{median}|{q3}"), {}),
        (printed("median|IQR", "{median}|{q1} - {q3}"), {}),
        (printed("Conc", "{median} ({q1},{q3})"), {"caption": "median (interquartile range)"}),
    ],
)
def test_medians_and_quartiles_are_quantiles_and_no_means(text, options):
    summary = read(text, n=12, **options)
    assert [(c.kind, c.level) for c in summary.columns] == [
        ("quantile", k / 4) for k in (1, 2, 3)
    ] * 2
    quartiles = np.quantile(READINGS, [0.25, 0.5, 0.75], 0)
    np.testing.assert_allclose(summary.threshold, quartiles.T.ravel(), rtol=1e-5)
    assert f"50%: {NUMBERS['median'][0]:.4g}" in str(summary)


def test_arrays_give_the_same_summaries_as_tables(key):
    table = read(printed("GM|GSD", "{gm}|{gsd}"), n=12)
    geometric = uq.Summary(NUMBERS["gm"], NUMBERS["gsd"], 12, geometric=True)
    np.testing.assert_allclose(geometric.sigma, table.sigma, rtol=1e-4)
    np.testing.assert_allclose(geometric.sigma[:2], stats.sem(LOGS), rtol=0.3)
    table = read(printed("Q1|Median|Q3", "{q1}|{median}|{q3}"), n=12)
    quantiles = {0.5: NUMBERS["median"], 0.25: NUMBERS["q1"], 0.75: NUMBERS["q3"]}
    ours = uq.Summary(n=12, quantiles=quantiles)
    order = [2, 0, 4, 3, 1, 5]
    np.testing.assert_allclose(ours.target[np.array(order)], table.target)
    np.testing.assert_allclose(ours.sd, table.sd, rtol=1e-4)
    np.testing.assert_array_equal(ours.resampled(key).mean, ours.mean)


@pytest.mark.slow
def test_summaries_of_each_kind_trace_and_batch(float32):
    def geometric(mean):
        return uq.Summary(mean, [1.2, 1.3], 12, geometric=True, relative_noise=0.1)

    def quartiles(q):
        return uq.Summary(n=12, quantiles={0.25: q, 0.75: 2 * q})

    for make in (geometric, quartiles):
        batch = make(np.stack([MEAN, 2 * MEAN]))
        for other in (jax.jit(make)(2 * MEAN), batch[1]):
            np.testing.assert_allclose(other.sigma, make(2 * MEAN).sigma, rtol=1e-5)
            assert np.isfinite(other.features(np.array([[0.0, -1.0], [1.0, 1e30]]))[0]).all()


def test_the_noise_of_a_log_reading():
    summary = uq.Summary([5.0, 5.0], [1.2, 1.2], 12, 0.3, relative_noise=0.1, geometric=True)
    u = np.array([5.0, 20.0])
    noise = np.hypot(0.3, 0.1 * u) * stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1, None])
    mean, variance = summary.assay.moments(u)
    np.testing.assert_allclose(mean, np.log(u + noise).mean(0), atol=5e-4)
    np.testing.assert_allclose(variance, np.log(u + noise).var(0), rtol=0.05)


def test_rows_before_the_dose_are_left_out_of_geometric_means_and_medians():
    summary = read(printed("GM (CV%)", "{gm} ({gcv})", below="0\t0 (NC)\n48\tBLQ"), n=12)
    assert len(summary.rows) == 2 and "line 5, line 6" in str(summary)
    summary = read("t,median,q1,q3,n\n0,0,0,0,9\n1,5,4,7,9\n8,2,1,3,9\n24,0.2,<0.1,0.3,9\n")
    assert [column.level for column in summary.columns[6:]] == [0.5, 0.75]


def test_a_column_for_each_arm():
    text = "Time,10 mg (n = 8),50 mg (n = 9)\n1,2 ± 1,10 ± 4\n"
    summary = read(text, arm={10: "10 mg", 50: "50 mg"}, caption="mean ± SD")
    assert summary.names == ("value at t = 1 in 10", "value at t = 1 in 50")
    assert np.c_[summary.mean, summary.sd, summary.n].tolist() == [[2, 1, 8], [10, 4, 9]]


def test_columns_of_readings_may_be_named_like_statistics():
    summary = read("t,median_intensity,CI\n1,1,4\n1,2,6\n1,3,5\n")
    assert summary.mean.tolist() == [2, 5]
    summary = read("t,low_mean,low_sd,CV_mean,CV_sd,n\n1,1,2,3,4,9\n")
    assert summary.names == ("low at t = 1", "CV at t = 1") and summary.sd.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("Conc", "{mean} ± {sd}", {}, "does not say what it is. Pass `caption`"),
        ("Conc", "{mean} ± {sd}", {"caption": "mean"}, "`caption` must name one spread"),
        ("Mean (SD)", "{mean} ({cv}%)", {}, "percentages"),
        ("Mean (SD)", "{mean} ({low}-{high})", {}, "line 3 .* not a finite number"),
        ("Mean (CI)", "{mean} ({low}-{high})", {}, "confidence level"),
        ("Mean (95% CI)", "{mean} ({low}-99)", {}, "lie evenly"),
        ("Mean (95% CI)", "{mean} (98-99)", {}, "line 3 .* does not hold its centre"),
        ("Median (range)", "{median} (0.1-99)", {}, "fitted with its IQR"),
        ("Median|IQR", "{median}|1.2", {}, "both ends"),
        ("Median", "{median}", {}, "pair of quartiles"),
        ("Geometric mean|SD", "{gm}|{sd}", {}, "fitted with its geometric SD"),
        ("Geometric mean|GSD", "{gm}|0.3", {}, "line 3 .* factor of at least 1"),
        ("Geometric mean|GSD", "-{gm}|{gsd}", {}, "line 3 .* negative"),
        ("Mean|CV", "{mean}|2.5", {}, "fractions or per cents"),
        ("Mean|SD", "{mean}|{sd}", {"sheet": 0}, "`sheet` is for"),
    ],
)
def test_a_summary_that_could_be_read_two_ways_is_refused(header, row, options, message):
    with pytest.raises(ValueError, match=message):
        read(printed(header, row), n=12, **options)


@pytest.fixture
def workbook(tmp_path):
    """A sheet of notes, and a table that is set in from the corner, with merged and % cells."""
    book = openpyxl.Workbook()
    book.active.title = "Notes"
    book.active.append(["Time is counted from the dose"])
    sheet = book.create_sheet("Plasma")
    rows = [["Study 7"], [], ["Dose", "Time (h)", "Mean", "CV", "n"]]
    rows += [[10, 1, 980, 0.015, 12], [None, 8, 1.234, 0.01, "12"], [], ["The assay was HPLC."]]
    for row in rows:
        sheet.append([None, *row])
    sheet.merge_cells("B4:B5")
    sheet["E4"].number_format = sheet["E5"].number_format = "0.0%"
    book.save(tmp_path / "study.xlsx")
    return book, tmp_path / "study.xlsx"


def test_a_workbook(workbook):
    book, path = workbook
    for options in ({}, {"sheet": "plasma"}, {"sheet": 1}):
        summary = uq.read_measurements(path, **options)
        assert summary.names == ("value at t = 1 in 10", "value at t = 8 in 10")
        np.testing.assert_allclose([summary.mean, summary.sd], [[980, 1.234], [14.7, 0.01234]])
    book.copy_worksheet(book["Plasma"])["D5"] = "high"
    book.save(path)
    for options, message in [
        ({}, r"sheets \['Plasma', 'Plasma Copy'\]. Pass one as `sheet`"),
        ({"sheet": "Urine"}, "`sheet` is 'Urine'"),
        ({"sheet": 2}, "row 5 has 'high' under 'Mean'"),
    ]:
        with pytest.raises(ValueError, match=message):
            uq.read_measurements(path, **options)
    book["Plasma"]["XFD100000"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="the limit is 5,000,000 cells"):
        uq.read_measurements(path, sheet=1)
    path.write_text("time,conc\n")
    with pytest.raises(ValueError, match="not an Excel workbook"):
        uq.read_measurements(path)


PKDB = """\
study,individual,group,count,intervention,measurement_type,substance,tissue,label,\
time,time_unit,value,mean,sd,se,cv,unit
S,NA,all,9,D1,concentration,drug,plasma,a,30,min,NA,4,1.5,0.5,NA,ng/ml
S,NA,all,9,D1,concentration,drug,plasma,a,2,hr,NA,2,NA,0.25,NA,ng/ml
S,NA,all,9,D1,amount,drug,urine,b,2,hr,NA,50,NA,NA,0.1,mg
S,P1,NA,NA,D1,concentration,drug,plasma,c,2,hr,1.5,NA,NA,NA,NA,ng/ml
S,P2,NA,NA,D1,concentration,drug,plasma,c,2,hr,2.5,NA,NA,NA,NA,ng/ml
"""


def test_pkdb_s_layout():
    with pytest.raises(ValueError, match=r"line 3 has 'hr' .* `time=\"time \(h\)\"`"):
        read(PKDB)
    summary = read(PKDB, time="time (min)")
    plasma, urine = "drug, plasma", "drug, urine"
    assert [row[:3] for row in summary.rows] == [
        ("D1", 30, plasma),
        ("D1", 120, plasma),
        ("D1", 120, urine),
    ]
    np.testing.assert_allclose(summary.sd, [1.5, 0.75, 5])
    summary = read(PKDB, time="time (h)", observable={"[C]": plasma})
    assert summary.names == ("[C] at t = 0.5 in D1", "[C] at t = 2 in D1")
    with pytest.raises(ValueError, match=r"60 times the table's.*time \(min\)"):
        summary.aligned(uq.Labelled(None, [30, 120], "[C]"), 2)
    with pytest.warns(UserWarning, match="missing"):
        assert read(PKDB.split("S,P1")[0] + "```", time="time (min)").rows[0][:3] == (
            "D1",
            30,
            plasma,
        )
    individuals = read(PKDB, value="value")
    assert individuals.names == ("drug at t = 2 in D1",) and individuals.n.tolist() == [2]


def test_glimepiride():
    path = outside("glimepiride_helmy2013.tsv")
    summary, table = uq.read_measurements(path, time="time (min)"), pd.read_csv(path, sep="\t")
    assert [row.arm for row in summary.rows] == table.intervention.tolist()
    assert [row.time for row in summary.rows] == (60 * table.time).tolist()
    expected = table[["mean", "sd", "count"]].fillna(0)
    np.testing.assert_allclose(np.c_[summary.mean, summary.sd, summary.n], expected)
    arm = uq.Labelled(lambda x: x, 60 * table.time.unique(), "[Cve_gli]")
    model = uq.Arms(dict.fromkeys(table.intervention, arm))
    assert summary.aligned(model, 75).positions.tolist() == list(range(75))
