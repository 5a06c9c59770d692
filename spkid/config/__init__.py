"""Loading, validating and printing configs."""
