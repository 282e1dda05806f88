"""Walking, moving, splitting and joining the nested containers that batches and outputs are made of."""
