"""Summaries of measurements."""

from jaxuq.data.assay import Assay
from jaxuq.data.columns import Column
from jaxuq.data.matching import Row
from jaxuq.data.summary import Influence, Summary
from jaxuq.files.schema.fields import Fields

KINDS = {
    "Summary": Fields(
        Summary,
        mean="mean",
        sd="sd",
        n="n",
        assay=Fields(
            Assay, noise="noise", relative_noise="relative_noise", lower="lower", upper="upper"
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
    ),
    "Group": Fields(Row, arm="arm", time="time", name="name", origin="origin", binding="binding"),
    "Statistic": Fields(Column, kind="kind", group="group", other="other", level="level"),
    "Influence": Fields(
        Influence, column="statistic", subject="subject", value="value", subjects="subjects"
    ),
}
