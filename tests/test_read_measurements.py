import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq

OUTSIDE = Path(__file__).resolve().parents[2] / "shared" / "data" / "outside"
CLEAN = "time,conc\n0.5,1.5\n0.5,2.5\n0.5,2\n2,1234.5\n2,1000\n2,1100\n"


def read(text, **options):
    return uq.read_measurements(io.StringIO(text), **options)


def outside(name):
    if not (OUTSIDE / name).exists():
        pytest.skip(f"{name} is not distributed with the project")
    return OUTSIDE / name


@pytest.fixture(scope="module")
def study():
    """Two arms and two observables, read from the same 12 subjects at two times."""
    rng = np.random.default_rng(0)
    keys = [(dose, s, t) for dose in (1.0, 10.0) for s in range(12) for t in (0.1, 2.0)]
    frame = pd.DataFrame(keys, columns=["Dose", "Subject", "Time (h)"])
    size = np.repeat(rng.lognormal(0, 0.3, 24), 2) * frame["Dose"]
    frame["parent"] = size * np.exp(-frame["Time (h)"]) * rng.lognormal(0, 0.05, 48)
    frame["metabolite"] = size * frame["Time (h)"] * rng.lognormal(0, 0.05, 48)
    return frame


def labelled(dose, ts=(2.0, 1.0, 0.1), names=("metabolite", "parent")):
    return uq.Labelled(lambda x: dose * x[0] * jnp.ones((len(ts), 2)), ts, names)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffTime (h);CONC [nM]\r\n0,5;1,5\r\n0,5;2,5\r\n0,5;2\r\n2;1.234,5\r\n2;1000\r\n2;1100",
        "Study 7: time and dose,\n\n" + CLEAN.replace("\n", ",\n,,\n"),
        CLEAN.replace(",", "\t").replace("1234.5", "1,234.5"),
        "Name,Ann\nDose,10\n" + CLEAN,
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , ").replace("1234.5", "1 234.5") + "time , conc\n",
        ',conc,t\n1,1100,2\n2,"1,234.5",2.0\n3,1e3,2\n4,2,.5\n5,1.5,0.50\n6,+2.5,0.5\n',
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    summary = uq.read_measurements(tmp_path / "a.csv")
    assert [row.time for row in summary.rows] == [0.5, 2]
    np.testing.assert_allclose(summary.mean, [2, 1111.5])
    np.testing.assert_allclose(summary.sd, [0.5, np.std([1234.5, 1000, 1100], ddof=1)])


def test_every_form_of_one_study_gives_the_same_summary(study):
    keys = ["Dose", "Time (h)"]
    long = study.melt([*keys, "Subject"], var_name="analyte").sample(frac=1, random_state=0)
    published = long.groupby([*keys, "analyte"])["value"].agg(["mean", "std", "count"])
    with_sem = long.groupby([*keys, "analyte"])["value"].agg(["mean", "sem"])
    side_by_side = study.drop(columns="Subject").groupby(keys).agg(["mean", "std", "count"])
    model = uq.Arms({10: labelled(10), "1": labelled(1)})
    position = [10, 11, 6, 7, 4, 5, 0, 1]
    for table, options in [
        (study, {}),
        (long, {}),
        (published, {}),
        (with_sem, {"n": 12}),
        (side_by_side, {}),
    ]:
        summary = uq.read_measurements(table, **options).aligned(model, 12)
        order = np.argsort(summary.readout[:8])[np.argsort(np.argsort(position))]
        assert summary.readout[order].tolist() == position
        np.testing.assert_allclose(summary.mean[order], published["mean"])
        np.testing.assert_allclose(summary.sd[order], published["std"])
        assert (summary.n == 12).all()
        np.testing.assert_allclose(summary.features(np.arange(12)[None])[0, order], position)
    assert model(jnp.ones(1)).tolist() == [10] * 6 + [1] * 6


@pytest.mark.slow
def test_matching_traces_and_survives_float32(study, float32):
    summary = uq.read_measurements(study, where={"dose": 10})
    expected = [5, 4, 1, 0] * 2
    assert summary.aligned(labelled(1), 6).readout.tolist() == expected
    traced = jax.jit(lambda s, ts: s.aligned(labelled(1, ts), 6).readout)
    assert traced(summary, jnp.array([2, 1, 0.1])).tolist() == expected


@pytest.mark.parametrize(
    ("model", "q", "message"),
    [
        (uq.Arms({1: labelled(1)}), 6, r"row 24 \(parent at t = 0.1 in 10\) is in none"),
        (labelled(1), 6, "row 24 .* second arm"),
        (uq.Arms({1: labelled(1, [0.1, 2.01]), 10: labelled(1)}), 10, "row 1 .* nearest is 2.01"),
        (uq.Arms({1: labelled(1, names="ab"), 10: labelled(1)}), 9, "row 0 .* observables"),
        (uq.Labelled(None, [0.1, 2]), 8, "8 outputs"),
        (jnp.exp, 8, "by time and name"),
        (None, 8, "by_position"),
    ],
)
def test_a_mismatch_names_the_row(study, model, q, message):
    with pytest.raises(ValueError, match=message):
        uq.read_measurements(study).aligned(model, q)


def test_rounded_times_and_a_lone_observable_match():
    summary = read(CLEAN.replace("0.5,", "0.333,"))
    assert summary.aligned(uq.Labelled(None, [0, 1 / 3, 2], "central"), 3).readout[:2].tolist() == [
        1,
        2,
    ]
    assert summary.by_position().aligned(None, 2).readout[:2].tolist() == [0, 1]


def test_missing_cells_and_groups_of_one_are_reported():
    with pytest.warns(UserWarning, match="2 missing values: line 8, line 9"):
        summary = read(CLEAN + "2,NA\n3,\n4,700\n")
    assert summary.n.tolist() == [3, 3, 1]
    assert len(summary.labels) == 5
    assert "line 8" in str(summary)
    no_spread = read("t,mean,sd,n\n1,4,1,9\n2,8,,9\n3,2,.5,9\n4,12,3,9\n5,6,1.5,9\n6,1,.25,9")
    assert "variance of value at t = 2" not in no_spread.labels
    assert no_spread.sigma[1] == pytest.approx(2 / 3, rel=0.25)


def test_spellings_of_a_label_are_one_group_but_formulae_differ():
    rows = ["Low,CO,1", "low.,CO,2", "ｌｏｗ,CO,3", "low,Co,4", "low,Co,6"]
    summary = read("\n".join(["arm,species,y", *rows]))
    assert summary.names == ("CO in low", "Co in low")
    assert summary.mean.tolist() == [2, 5]


def labelled_rows(heading, labels, size=2):
    """`size` readings of each label at each of two times. The k-th label's are near 10 k."""
    rows = [(t, x, 10 * k + i) for t in (1, 2) for k, x in enumerate(labels) for i in range(size)]
    return f"time,{heading},value\n" + "".join(f"{t},{x},{y}\n" for t, x, y in rows)


@pytest.mark.parametrize(
    "labels", ["AA Aa aa", "AaBb aabb AABB", "Rh/Rh Rh/rh rh/rh", "A a", "AB Ab aB ab", "g_Tt g_tt"]
)
def test_genotypes_keep_their_case(labels):
    labels = labels.split()
    text = labelled_rows("group", labels)
    summary = read(text)
    means = {row.arm: m for row, m in zip(summary.rows, summary.mean.tolist(), strict=True)}
    assert means == {label: 10 * k + 0.5 for k, label in enumerate(labels)}
    assert read(text, where={"group": labels[1]}).mean.tolist() == [10.5, 10.5]
    with pytest.raises(ValueError, match="'genotype' splits"):
        read(text.replace("group", "genotype"))


def test_an_abbreviation_in_either_case_is_one_label():
    text = labelled_rows("group", ["WT", "wt", "KO", "ko"])
    assert read(text).n.tolist() == [4] * 4
    assert read(text, where={"group": "Ko"}).mean.tolist() == [25.5, 25.5]


@pytest.mark.parametrize("control", ["None", "-", "NA", ".", ""])
@pytest.mark.parametrize("shares", [(1, 1), (4, 1), (1, 4)])
def test_a_control_without_a_label_is_not_pooled(control, shares):
    text = labelled_rows("inhibitor", [control] * shares[0] + ["X"] * shares[1])
    # pandas reads most of these as NaN.
    for table in (io.StringIO(text), pd.read_csv(io.StringIO(text))):
        with pytest.raises(ValueError, match="'inhibitor' splits"):
            uq.read_measurements(table)


def test_a_gap_in_an_unused_column_is_no_group():
    assert read(labelled_rows("site", ["A"], 4).replace("A", "NA", 1)).n.tolist() == [4, 4]


@pytest.mark.parametrize("other", ["n_blq", "N (BLQ)", "n<LLOQ", "n_missing", "n (%)"])
def test_only_the_sample_size_is_taken_for_n(other):
    with pytest.raises(ValueError, match="need a sample size.* Pass `n`"):
        read(f"time,mean,sd,{other}\n1,1,.2,1\n2,.5,.2,3\n")
    summary = read(f"time,mean,sd,{other},N (mice)\n1,1,.2,1,8\n2,.5,.2,3,9\n")
    assert summary.n.tolist() == [8, 9]


def test_each_observable_may_have_its_own_unit():
    rows = ["1,h,a,1,µg/L", "1,h,a,3,ug/l", "1,h,a,2,", "1,h,b,5,nM", "1,h,b,7,nM"]
    summary = read("\n".join(["time,time_unit,analyte,conc,conc_unit", *rows]))
    assert summary.mean.tolist() == [2, 6]


def test_three_decimals_are_in_doubt_only_beside_whole_numbers():
    assert read("t\ty\n10\t1.250\n10\t1.750\n").mean.tolist() == [1.5]
    assert read("t\ty\n0.5\t1.250\n0.5\t980\n").mean.tolist() == [490.625]
    assert read("t\ty\n1\t1.250\n1\t980\n", decimal=",").mean.tolist() == [1115]


def test_numbers_keep_every_digit():
    rng = np.random.default_rng(4)
    values = rng.uniform(1, 2, 30) * 10.0 ** -np.arange(30)
    rows = [f"{t},{np.format_float_positional(y)}" for t, y in enumerate(values)]
    summary = read("\n".join(["time,value", *rows]), relative_noise=0.1)
    np.testing.assert_array_equal(summary.mean, values)


NONMEM = pd.DataFrame(
    [
        row
        for subject, dose in enumerate([10, 10, 50, 50], 1)
        for row in [
            (subject, 0, dose, 0, 1, 1),
            (subject, 1, 0, dose + subject, 0, 0),
            (subject, 2, 0, subject, 0, 0),
            (subject, 2, dose, 0, 1, 1),
        ]
    ],
    columns=["ID", "TIME", "AMT", "DV", "EVID", "MDV"],
)


@pytest.mark.parametrize("without", [[], ["EVID"], ["MDV"], ["EVID", "MDV"]])
@pytest.mark.parametrize("blank", [0, "."])
def test_doses_are_not_readings(without, blank):
    table = NONMEM.astype(object).drop(columns=without)
    table[["AMT", "DV"]] = table[["AMT", "DV"]].mask(NONMEM[["AMT", "DV"]] == 0, blank)
    text = table.to_csv(index=False)
    summary = read(text, arm="AMT")
    assert summary.names == tuple(f"DV at t = {t} in {d}" for d in (10, 50) for t in (1, 2))
    assert summary.mean.tolist() == [11.5, 1.5, 53.5, 3.5]
    assert uq.read_measurements(table, where={"AMT": 50}).mean.tolist() == [53.5, 3.5]
    with pytest.raises(ValueError, match="'AMT' splits"):
        read(text)


def test_other_rows_of_nonmem_s_layout():
    def with_row(position, *row):
        extra = pd.DataFrame([row], columns=NONMEM.columns)
        table = pd.concat([NONMEM[:position], extra, NONMEM[position:8]], ignore_index=True)
        return uq.read_measurements(table)

    assert with_row(2, 1, 1.5, 0, 99, 0, 1).mean.tolist() == [11.5, 1.5]
    assert with_row(2, 1, 1.5, 0, 0, 2, 0).mean.tolist() == [11.5, 1.5]
    duplicate = with_row(2, 1, 1, 0, 13, 0, 0)
    assert (duplicate.mean.tolist(), duplicate.n.tolist()) == ([12, 1.5], [2, 2])
    with pytest.raises(ValueError, match="row 4 repeats row 2"):  # Before and after a dose.
        with_row(4, 1, 2, 0, 30, 0, 0)


def test_an_amount_beside_every_reading_is_no_dose_row():
    assert read("t,amt,conc\n0,5,0\n1,5,2\n1,5,4\n").mean.tolist() == [0, 3]
    assert read("t,amt\n1,2\n1,4\n").mean.tolist() == [3]


def test_warfarin_and_examplomycin():
    path = outside("warfarin.csv")
    summary = uq.read_measurements(path)
    readings = pd.read_csv(path).query("EVID == 0").groupby(["TIME", "DVID", "ID"])["DV"].mean()
    expected = readings.groupby(["TIME", "DVID"]).agg(["mean", "count"])
    assert [(row.time, row.name) for row in summary.rows] == list(expected.index)
    np.testing.assert_allclose(np.c_[summary.mean, summary.n], expected)
    path = outside("examplomycin.csv")
    expected = pd.read_csv(path).query("EVID == 0").groupby("TIME")["DV"].std()
    np.testing.assert_allclose(uq.read_measurements(path).sd, expected)


def test_a_column_of_remarks_is_not_an_observable():
    summary = read("t,a,b,remarks\n1,1,4,\n1,2,6,checked\n1,3,5,\n")
    assert summary.mean.tolist() == [2, 5]
    assert "remarks" in summary.notes[0]


def test_an_sd_in_per_cent_is_not_taken_for_one_in_the_unit_of_the_mean():
    text = "time,Mean (mg/L),SD (%),n\n1,5,1.3,12\n2,3,1.4,12\n"
    with pytest.raises(ValueError, match="percentage"):
        read(text)
    np.testing.assert_allclose(read(text, mean="Mean").sd, [1.3, 1.4])
    np.testing.assert_allclose(read(text, caption="mean (CV%)").sd, [0.065, 0.042])
    np.testing.assert_allclose(read(text.replace("mg/L", "%")).sd, [1.3, 1.4])


def test_one_column_for_each_animal():
    summary = read("day,a,b,c\n1,1,2,3\n2,4,6,8\n", value={"size": ["a", "b", "c"]})
    assert summary.names == ("size at t = 1", "size at t = 2")
    np.testing.assert_allclose(summary.target, [2, 6, 1, 4])


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_limits_of_the_assay_bias_nothing(noise):
    rng = np.random.default_rng(1)
    y = rng.lognormal(0, 0.7, 20_000) + noise * rng.normal(size=20_000)
    cells = np.where(
        y < 0.8, np.where(y < 0.5, "BLQ", "< 0.8"), np.where(y > 2, ">2", y.astype(str))
    )
    summary = uq.read_measurements(
        {"value": cells}, noise=noise, lower_limit=0.5, quantiles=[0.1, 0.6, 0.99], above=1
    )
    columns = summary.by_position().features(rng.lognormal(0, 0.7, 400_000))
    assert np.abs((columns.mean(0) - summary.target) / summary.sigma).max() < 3
    assert abs(summary.mean[0] - y.mean()) > 20 * summary.sigma[0]


def test_errors_and_replicates_follow_repeated_studies(key):
    """400 small studies of skewed, correlated readings, as the 400 times of one table."""
    rng = np.random.default_rng(2)

    def draw(n):
        return np.exp(rng.multivariate_normal([0, 1], [[0.16, 0.1], [0.1, 0.16]], n))

    a, b = draw(400 * 60).T
    table = {"t": np.repeat(np.arange(400), 60), "a": a, "b": b}
    summary = uq.read_measurements(table, correlations=True, above=1.5)
    target, sigma = np.asarray(summary.target), np.asarray(summary.sigma)
    kinds = [slice(0, 800, 2), slice(800, 1600, 2), slice(1600, 2400, 2), slice(2400, None)]
    for kind in kinds:
        assert sigma[kind].mean() == pytest.approx(target[kind].std(), rel=0.15)
    moves = (summary.resampled(key).target - target) / sigma
    together = np.corrcoef(moves[0:800:2], moves[1:800:2])[0, 1]
    assert together == pytest.approx(np.corrcoef(a, b)[0, 1], abs=0.1)


def test_replicates_set_the_error_bars_when_n_is_huge():
    rng = np.random.default_rng(3)
    t = np.repeat(np.arange(1.0, 41), 3)
    table = {"t": t, "batch": [1, 2, 3] * 40, "mean": t * rng.normal(1, 0.06, 120), "sd": t / 2}
    summary = uq.read_measurements(table, n=1e5)
    assert np.mean(summary.sigma[:40] / summary.mean) == pytest.approx(0.06 / 3**0.5, rel=0.15)
    np.testing.assert_allclose(summary.sd, t[::3] / 2)


def test_single_cells():
    path = outside("internalisation_cells_500.csv")
    summary = uq.read_measurements(path, value="cy5", arm="quenched", where={"temp_C": 37})
    cells = pd.read_csv(path).query("temp_C == 37")
    keys = ["quenched", "time_min"]
    np.testing.assert_allclose(summary.mean, cells.groupby(keys)["cy5"].mean())
    within = cells.groupby([*keys, "repeat"])["cy5"].var().groupby(keys).mean()
    np.testing.assert_allclose(summary.sd**2, within)
    assert np.median(summary.sigma[:14] / (summary.sd / np.sqrt(summary.n))) > 1.5
    with pytest.raises(ValueError, match="'temp_C' splits"):
        uq.read_measurements(path, value="cy5", arm="quenched")


def test_spheroids():
    path, arms = outside("spheroids_confocal.csv"), ["CellLine", "InitialCondition"]
    summary = uq.read_measurements(path, arm=arms)
    groups = pd.read_csv(path).groupby([*arms, "Day"])
    expected = groups.mean().stack()
    means = {
        (r.arm, r.time, r.name): m for r, m in zip(summary.rows, summary.mean.tolist(), strict=True)
    }
    assert len(means) == len(expected)
    for (line, size, day, name), mean in expected.items():
        assert means[f"{line}, {size}", day, name] == pytest.approx(mean)
    assert summary.n.sum() == 3 * 994
    assert (summary.sd == 0).any() and (summary.sigma > 0).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no header"),
        ("time,conc\n", {}, "empty"),
        (CLEAN + "2,high\n", {}, "line 8 has 'high' under 'conc'"),
        (CLEAN + "2,inf\n", {}, "line 8 has 'inf'"),
        (CLEAN + ",3\n", {}, "line 8 .* needs its time"),
        (CLEAN + "2,1,5\n", {}, "line 8 has a cell with no heading"),
        (CLEAN + "2,BLQ\n", {}, "line 8 .* `lower_limit`"),
        ('t,y\n1,"1,234"\n1,999\n', {}, "line 2 .* `decimal"),
        ("t;y\n1;1.234\n1;999\n", {}, "line 2 .* `decimal"),
        ("t;y\n1;1,5\n1;2.5\n", {}, "line 3 .* decimal comma"),
        *((f"t{mark}y\n1{mark}1.250\n2{mark}980\n", {}, "line 2 .* `decimal") for mark in ",\t| "),
        ("t,y,unit\n1,1000,ng/mL\n2,0.5,ug/mL\n", {}, "line 3 has 'ug/mL' .* line 2 has 'ng/mL'"),
        ("t,y,u\n1,900,nM\n1,800,nM\n2,1,µM\n2,2,µM\n", {}, "line 4 .* one unit"),
        ("time,time_unit,name,y\n30,min,a,1\n1,h,b,2\n", {}, "line 3 has 'h' .* one unit"),
        ("t,mean (mg/L),sd (µg/L),n\n1,1,200,3\n", {}, "different units"),
        ("t,conc,conc_sd\n1,1,2\n", {}, "'conc_sd' but no column of means"),
        ("t,conc\n1,1\n\ntime,value,subject\n2,10,1\n", {}, "more than one table: line 2"),
        ("arm,y\na,1\n\ntime,value,subject\n2,10,1\n", {}, "more than one table: line 2"),
        (CLEAN + "\nconc,time\n2,10\n", {}, "more than one table: line 9"),
        (CLEAN + "time,conc (µM)\n2,10\n", {}, "more than one table: line 8"),
        (f"Control\n{CLEAN}\nTreated\n{CLEAN}", {}, "more than one table: line 10 .* 'Treated'"),
        (CLEAN + "Treated,\n2,10\n", {}, "more than one table: line 8"),
        ("ID,TIME,CP,EVID\n1,1,2,0\n", {}, "no DV. Pass `value`"),
        ("ID,TIME,DV,EVID\n1,1,2,1\n", {}, "No row of the table is a reading"),
        ("ID,TIME,DV,EVID\n1,1,2,0\n1,1,90,0\n", {}, "line 3 repeats line 2"),
        ("t,a,b\n1,1,(2.5)\n1,2,(3.5)\n", {}, "line 2 has '.2.5.' under 'b'"),
        ("t,a,b\n1,1,2.5-\n1,2,3.5-\n", {}, "line 2 has '2.5-' under 'b'"),
        (CLEAN + "2,1_0\n", {}, "line 8 has '1_0'"),
        ("t,y,y\n1,1,2\n", {}, "two columns named 'y'"),
        ("t,y,sex\n1,1,f\n1,2,m\n1,3,f\n1,4,m\n", {}, "'sex' splits"),
        ("t,id,y\n1,1,1\n1,1,2\n", {}, "line 3 repeats line 2"),
        ("t,mean,sd,n\n1,1,1,3\n1,2,1,3\n", {}, "line 3 repeats line 2"),
        ("t,mean,sd\n1,1,1\n", {}, "`n`"),
        ("t,mean,sd,n\n1,1,-1,3\n", {}, "line 2 has '-1' under 'sd'"),
        ("t,mean,sd,n\n1,1,1,\n", {}, "line 2 .* count"),
        ("t,y,sd,n\n1,1,1,3\n", {}, "Pass `mean`"),
        (CLEAN, {"value": "c"}, "`value` names 'c'"),
        (CLEAN, {"where": {"time": 3}}, "`where` asks for '3'"),
        (CLEAN, {"noise": {"c": 1}}, "`noise`"),
        (CLEAN, {"correlations": True}, "`correlations` needs"),
    ],
)
def test_bad_tables_get_a_message_that_names_the_cause(text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)
