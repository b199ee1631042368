"""The calibration steps.

Each belt step has a `run_step(machine)` that writes the measurements that passed to the profile editor, and returns
its checks and figures.
"""
