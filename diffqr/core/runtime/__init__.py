"""What every family's recipes share: views, programs, targets, the compiler and the planner."""
