"""What `scheduler-manage` does through OpenStack's APIs, under the operator's own credentials.

The modules here import openstacksdk, which takes a second, so import them only when needed.
"""
