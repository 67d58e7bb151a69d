"""What running code needs around it: a clock, alarms, somewhere to spawn, and an agenda."""
