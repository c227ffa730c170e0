"""What the map from inputs to readouts is. `engines` computes it."""
