"""Summaries of measurements."""

from jaxuq.data.assay import Assay
from jaxuq.data.columns import Column
from jaxuq.data.matching import Row
from jaxuq.data.parts import Influence, Readings
from jaxuq.data.summary import Summary
from jaxuq.files.schema.fields import Entry, Fields

KINDS = {
    "Summary": Fields(
        Summary,
        mean="mean",
        sd="sd",
        n="n",
        assay=Fields(
            Assay,
            noise="noise",
            relative_noise="relative_noise",
            lower="lower",
            upper="upper",
            least_for_log=Entry("least_for_log", default=None),
            noise_share=Entry("noise_share", default=None),
            drift=Entry("drift", default=None),
            lag=Entry("lag", default=None),
        ),
        rows="groups",
        notes="notes",
        columns="statistics",
        target="y",
        sigma="sigma",
        threshold="threshold",
        influence="influence",
        position="position",
        outputs="outputs",
        least_sigma=Entry("least_sigma", default=None),
        model_error=Entry("model_error", default=None),
        readings=Entry("readings", default=None),
        same_subjects=Entry("same_subjects", default=None),
        linked=Entry("linked", default=False),
        noise_stated=Entry("noise_stated", default=True),
    ),
    "Readings": Fields(Readings, value="value", readout="group", subject="subject"),
    "Group": Fields(
        Row,
        arm="arm",
        time="time",
        name="name",
        origin="origin",
        binding="binding",
        leeway=Entry("leeway", default=0.0),
    ),
    "Statistic": Fields(Column, kind="kind", group="group", other="other", level="level"),
    "Influence": Fields(
        Influence, column="statistic", subject="subject", value="value", subjects="subjects"
    ),
}
