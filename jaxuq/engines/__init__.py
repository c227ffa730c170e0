"""How a model is computed: step rules, one retry policy, Diffrax and the fused kernel."""
