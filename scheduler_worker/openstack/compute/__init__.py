"""What `scheduler-manage` does through OpenStack's APIs, under the operator's own credentials.

`executor` carries out a plan, with a `transfer` for each move, and `goal_check` verifies the
result. All their calls go through `api`.

The modules here import openstacksdk, which takes a second, so import them only when needed.
"""
