"""NAF: feature upsampling by neighbourhood attention over a guide image."""
