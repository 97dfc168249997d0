"""The schedule, mostly in the simulator."""
