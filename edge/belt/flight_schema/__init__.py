"""The schema of `flight.json`, and its conversion to and from the pipeline's classes.

The field names of the `...Record` dataclasses are the stored keys, and the field order of the named tuples is the
stored order. Changing either makes saved flight recordings unreadable. No pipeline class is serialized directly, so
those can be renamed freely. A key that version 1 lacks has a default, which is the migration from that version.
"""
