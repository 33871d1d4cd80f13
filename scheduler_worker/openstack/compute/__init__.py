"""What `scheduler-manage` does through OpenStack's APIs, under the operator's own credentials.

`executor` is the one way in which servers are moved. It gives each wave of a plan to `waves`, where
a `transfer` or an `evacuation` follows each move, and in the end `goal_check` verifies the result.
All their calls go through `api`.

The modules here import openstacksdk, which takes a second, so import them only when needed.
"""
