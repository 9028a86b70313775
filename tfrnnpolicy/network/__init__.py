"""The layers of a policy and their one forward pass, from the gate to the compiled acting step."""
