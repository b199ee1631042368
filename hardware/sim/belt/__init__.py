"""The simulated belt line: its feeder, belt physics, camera and synthetic seeds."""
