"""The kernel that runs circuits. The circuit is data to it, so one for each semiring and dtype serves all rules."""
