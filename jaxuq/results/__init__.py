"""What every result can do: statistics, densities, the report, prediction and export."""
