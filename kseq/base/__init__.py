"""What every other part uses: arguments, trees of tensors, and named inputs and outputs."""
