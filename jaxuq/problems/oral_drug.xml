<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2">
  <model id="oral_drug" name="An invented drug with saturable metabolism, in mg, L and h"
         timeUnits="hour">
    <listOfUnitDefinitions>
      <unitDefinition id="hour">
        <listOfUnits><unit kind="second" exponent="1" scale="0" multiplier="3600"/></listOfUnits>
      </unitDefinition>
    </listOfUnitDefinitions>
    <listOfCompartments>
      <compartment id="lumen" size="1" spatialDimensions="3" constant="true"/>
      <compartment id="plasma" size="30" spatialDimensions="3" constant="true"/>
    </listOfCompartments>
    <listOfSpecies>
      <species id="gut" compartment="lumen"
               hasOnlySubstanceUnits="true" boundaryCondition="false" constant="false"/>
      <species id="drug" compartment="plasma" initialConcentration="0"
               hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="metabolite" compartment="plasma" initialConcentration="0"
               hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
    </listOfSpecies>
    <listOfParameters>
      <parameter id="dose" value="100" constant="true"/>
      <parameter id="ka" value="1" constant="true"/>
      <parameter id="Vmax" value="20" constant="true"/>
      <parameter id="Km" value="3" constant="true"/>
    </listOfParameters>
    <listOfInitialAssignments>
      <initialAssignment symbol="gut">
        <math xmlns="http://www.w3.org/1998/Math/MathML"><ci>dose</ci></math>
      </initialAssignment>
    </listOfInitialAssignments>
    <listOfReactions>
      <reaction id="absorption" reversible="false">
        <listOfReactants>
          <speciesReference species="gut" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="drug" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>ka</ci><ci>gut</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="metabolism" reversible="false">
        <listOfReactants>
          <speciesReference species="drug" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="metabolite" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><divide/>
              <apply><times/><ci>Vmax</ci><ci>drug</ci></apply>
              <apply><plus/><ci>Km</ci><ci>drug</ci></apply>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="excretion" reversible="false">
        <listOfReactants>
          <speciesReference species="metabolite" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>clearance</ci><ci>metabolite</ci></apply>
          </math>
          <listOfLocalParameters><localParameter id="clearance" value="8"/></listOfLocalParameters>
        </kineticLaw>
      </reaction>
    </listOfReactions>
  </model>
</sbml>
