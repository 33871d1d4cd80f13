"""A small column store, which lets a filter test every host in one numpy operation.

A `Store` is a list of Python objects (its items) and a `ChangeLog`. The fleet is the store whose
items are the compute nodes. Item `i` is row `i` of every column.

Columns are materialised views. Each is built when it is first asked for, and on later reads it
recomputes only the rows that the log shows to have changed. There are four kinds:

- `DerivedColumn` holds a number for each item, such as a metric.
- `Categories` groups the items by a value that many share, such as a set of traits, so that a test
  runs once for each distinct value and not once for each item.
- `Vocabulary` holds the names that occur on any item, such as metadata keys.
- `Tally` counts each item's members by tag, such as a node's instances by image property.

Start with store.py. Nothing in this package knows about scheduling.
"""
