"""Procedures that measure a machine, with a technician's help, and write the results to its profile.

`procedures` and `speckle_procedure` are the entry points. `steps` has one module per calibration step, and
`estimation` has the measurements that several steps share.
"""
