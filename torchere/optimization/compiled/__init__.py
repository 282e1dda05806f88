"""An update as compiled graphs: the user's step, backward, clipping and torch's own optimizers."""
