"""The units that steer and record a run, and the workflow that wires them."""
