"""What a state dict leaves out: changed attributes, train and eval modes, and gradients that no step has used."""
