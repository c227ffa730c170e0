"""What `read_sbml` takes, and what it refuses: features, faulty files, sizes and names."""

import gzip
import itertools
import sys

import numpy as np
import pytest
from sbml_tools import (
    COMP,
    compartment,
    document,
    event,
    external,
    function,
    math,
    parameter,
    reaction,
    read,
    rule,
    species,
    submodels,
)

import jaxuq as uq
from jaxuq.models.sbml import formulas, limits
from jaxuq.problems import oral_drug

BASE = compartment("cell", 2), species("A", 3), parameter("k", 0.5)
FBC = 'xmlns:fbc="http://www.sbml.org/sbml/level3/version1/fbc/version2" fbc:required="false"'
QUAL = 'xmlns:qual="http://www.sbml.org/sbml/level3/version1/qual/version1" qual:required="true"'


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (rule("k", "delay(A, 1)"), r"the function `delay` in 'k' \(line \d+\)"),
        (rule(None, "k - A", "algebraic"), "an algebraic rule"),
        (("Constraints", f"<constraint>{math('A > 0')}</constraint>"), "a constraint"),
        (reaction("r", "A", None, None), "no kinetic law in 'r'"),
        (event("e", "A > 1", f"<delay>{math('1')}</delay>", k="1"), "with a delay in 'e'"),
        (event("e", "A > 1", f"<priority>{math('1')}</priority>", k="1"), "with a priority in 'e'"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, element, message):
    with pytest.raises(ValueError, match=f"model.xml uses what is not supported: .*{message}"):
        read(tmp_path, *BASE, element)


def test_fast_reactions_packages_and_instants_are_refused_too(tmp_path):
    with pytest.raises(ValueError, match="a fast reaction in 'r'"):
        read(tmp_path, *BASE, reaction("r", "A", None, "k", 'fast="true"'), version=1)
    with pytest.raises(ValueError, match="`qual` package"):
        read(tmp_path, *BASE, packages=QUAL)
    bounded = reaction("r", "A", None, "k", 'fbc:upperFluxBound="k"')
    text = document(*BASE, bounded, packages=FBC).replace('id="m"', 'id="m" fbc:strict="false"')
    (path := tmp_path / "flux.xml").write_text(text)
    with pytest.raises(ValueError, match="`fbc` package"):
        uq.read_sbml(path)
    with pytest.raises(ValueError, match="trigger of event 'e' .* inequality"):
        read(tmp_path, *BASE, rule("A", "1", "rate"), event("e", "2 * A == 7", k="1")).simulate(1)


def test_an_invalid_file_gets_libsbmls_message_and_line(tmp_path):
    text = document(*BASE, species("B", 1, inside="nucleus"))
    line = text[: text.index('id="B"')].count("\n") + 1
    faults = {
        text: f"not valid SBML.\nLine {line}: .*'nucleus'",
        text[:300]: "not valid SBML.\nLine",
        "": "not valid SBML",
        "<html><body/></html>": "not valid SBML",
        document(*BASE, rule("k", "A"), rule("A", "k")): "not valid SBML",
        document(*BASE, rule("k", "<ci>print('text')</ci>")): "not valid SBML",
        text.replace("<sbml", '<!DOCTYPE sbml [<!ENTITY a "b">]><sbml'): "XML entity",
    }
    for text, message in faults.items():
        (path := tmp_path / "model.xml").write_text(text)
        with pytest.raises(ValueError, match=message):
            uq.read_sbml(path)
    path.write_bytes(gzip.compress(text.encode()))
    with pytest.raises(ValueError, match="unpack"):
        uq.read_sbml(path)
    with pytest.raises(FileNotFoundError, match="absent.xml"):
        uq.read_sbml(tmp_path / "absent.xml")
    with pytest.raises(TypeError, match="`path`"):
        uq.read_sbml(text)


def test_a_file_reads_the_same_as_editors_save_it(tmp_path):
    text, expected = oral_drug.MODEL.read_text(), uq.read_sbml(oral_drug.MODEL).initial
    path = tmp_path / "μ model.sbml"
    for variant in ("\ufeff" + text.replace("\n", "\r\n"), text.partition("\n")[2]):
        path.write_bytes(variant.encode())
        assert uq.read_sbml(str(path)).initial == expected


def test_submodels_come_from_other_files(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/cell.xml").write_text(document(*BASE))
    options = {"packages": COMP, "inside": submodels("outer", "outer")}
    sbml = read(tmp_path, **options, after=external("parts/cell.xml"))
    assert sbml.species == ("[s0__A]", "[s1__A]") and sbml.initial["s1__A"] == 6
    with pytest.raises(FileNotFoundError, match="includes a model from 'cell.xml'"):
        read(tmp_path, **options, after=external("cell.xml"))
    with pytest.raises(ValueError, match="includes itself"):
        read(tmp_path, **options, after=external("model.xml"))


def test_formulas_may_be_as_deep_and_as_long_as_the_limit(tmp_path):
    def nested(depth):
        return "<apply><minus/>" * depth + "<ci>k</ci>" + "</apply>" * depth

    def long(terms):
        return f"<apply><plus/>{'<ci>k</ci>' * terms}</apply>"

    for formula, size, value in ((nested, 990, 0.5), (long, 1980, 990)):
        assert read(tmp_path, *BASE, rule("A", formula(size))).initial["[A]"] == value
        with pytest.raises(ValueError, match="over 2,000 deep"):
            read(tmp_path, *BASE, rule("A", formula(50 * size)))


def test_a_small_file_that_would_grow_without_bound_is_refused(tmp_path, monkeypatch):
    levels = (
        f'<comp:modelDefinition id="m{i}">{submodels(*[f"m{i + 1}"] * 8) * (i < 9)}'
        "</comp:modelDefinition>"
        for i in range(10)
    )
    after = f"<comp:listOfModelDefinitions>{''.join(levels)}</comp:listOfModelDefinitions>"
    with pytest.raises(ValueError, match="with those of its submodels, and the limit is"):
        read(tmp_path, packages=COMP, inside=submodels("m0"), after=after)
    chain = [(parameter(f"p{i}"), rule(f"p{i}", f"p{i + 1}")) for i in range(301)]
    with pytest.raises(ValueError, match="over 300 assignments"):
        read(tmp_path, *itertools.chain(*chain), parameter("p301", 1))
    with pytest.raises(ValueError, match="over 30 functions"):
        read(tmp_path, *(function(f"f{i + 1}", f"lambda(a, f{i}(a))") for i in range(31)))
    monkeypatch.setattr(formulas, "MAX_OPERATIONS", 2000)
    doubling = [function(f"f{i + 1}", f"lambda(a, f{i}(a + 1) * f{i}(a * 3))") for i in range(25)]
    with pytest.raises(ValueError, match="functions written out"):
        read(tmp_path, *BASE, function("f0", "lambda(a, a)"), *doubling, rule("A", "f25(k)"))
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="bytes, and the limit is 1,000"):
        uq.read_sbml(oral_drug.MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": "vmax"}, "`vary` names 'vmax'.* nearest names are Vmax,"),
        ({"vary": "clearance"}, "nearest names are excretion.clearance,"),
        ({"observe": "[Drug]"}, r"`observe` names '\[Drug\]'.* are \[drug\],"),
        ({"observe": {"a": lambda v: v["durg"]}}, "`observe` names 'durg'.* are drug,"),
        ({"observe": {"a": lambda v: v["drug"][:1]}}, "one value a time"),
        ({"observe": ["gut", "gut"]}, "`observe` must not repeat"),
        ({"values": {"[ka]": 1}}, r"`values` names '\[ka\]'.* are ka,"),
        ({"values": {"ka": [1, 2]}}, r"`values\['ka'\]` must be one number"),
        ({"values": {"ka": np.nan}}, r"`values\['ka'\]` must be finite"),
        ({"vary": "drug", "values": {"[drug]": 1}}, "name 'drug' more than once"),
        ({"vary": "absorption"}, "which a kinetic law of the file computes"),
        ({"vary": []}, "`vary` must name at least one"),
        ({"events": uq.Bolus(0, 1)}, "must name its species"),
        ({"events": uq.Bolus(0, 1, "plasma")}, "names the compartment"),
        ({"events": uq.Switch(1, lambda t, y, x: y)}, "cannot change the field"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        uq.read_sbml(oral_drug.MODEL).model([1, 2], **arguments)


def test_a_missing_value_is_asked_for_only_where_it_is_needed(tmp_path):
    sbml = read(tmp_path, compartment("cell", None), species("A", 3), parameter("k"))
    assert sbml.simulate(1, "[A]").squeeze() == 3 and np.isnan(sbml.parameters["k"])
    for call in (sbml.simulate, sbml.model):
        with pytest.raises(ValueError, match="no value for cell"):
            call(1, "A")
    assert sbml.simulate(1, "A", values={"cell": 2}).squeeze() == 6
    with pytest.raises(ValueError, match="`x` must be the 1 values in `vary`"):
        sbml.model(1, "[A]")([1, 2])


def test_without_libsbml_the_error_names_the_extra(monkeypatch):
    for name in ("elements", "document", "mathml"):
        monkeypatch.delitem(sys.modules, f"jaxuq.models.sbml.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "libsbml", None)
    with pytest.raises(ImportError, match=r"jaxuq\[sbml\]"):
        uq.read_sbml(oral_drug.MODEL)
