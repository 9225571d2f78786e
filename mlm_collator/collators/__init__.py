"""The options, the frozen plan that they make, and the collators: thin faces over a plan."""
