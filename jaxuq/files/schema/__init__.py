"""The file format: each kind of object that a file may hold, and the names of its entries.

Every string in this package belongs to the format, and every keyword to the classes. So a renamed
field changes a keyword here, and no file. See "Changing the format" in docs/files.md.
"""

from jaxuq.files.schema import data, emulator, ensemble, inversion, moments, population, priors
from jaxuq.files.schema.fields import Fields

FORMAT_VERSION = 2

KINDS: dict[str, Fields] = (
    priors.KINDS | ensemble.KINDS | data.KINDS | moments.KINDS | inversion.KINDS | population.KINDS
) | emulator.KINDS
KIND_OF_CLASS = {fields.cls: kind for kind, fields in KINDS.items()}
