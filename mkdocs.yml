site_name: jaxuq
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              warnings: false
nav:
  - Which method to use: index.md
  - Tutorial: tutorial.md
  - Recipes: recipes.md
  - Models: models.md
  - Doses, jumps and steady states: events.md
  - Reaction networks: reactions.md
  - Simulators that are not JAX: simulators.md
  - SBML models: sbml.md
  - Priors: priors.md
  - Measurements: data.md
  - Populations: populations.md
  - Fitting averages: fitting.md
  - Inverting a distribution: inversion.md
  - Judging a result: judging.md
  - Distances: distances.md
  - Choosing what to measure: design.md
  - Plots: plots.md
  - Files: files.md
  - Transformations and precision: transformations.md
  - The fused kernel: fused.md
  - Several devices: scaling.md
  - Performance: performance.md
  - Timings: timings.md
  - How well populations are recovered: population-evidence.md
  - Villalón et al., reproduced: reproduced-villalon.md
  - Pilosov, reproduced: reproduced-pilosov.md
  - A real data set: internalisation.md
  - Coming from BET, LUQ or mud: from-bet.md
  - API: api.md
  - Architecture: architecture.md
